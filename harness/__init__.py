"""What the benchmarks, the sweep and the conformance run share. It imports none of them."""
