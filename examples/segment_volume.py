"""Segment a volume with a compiled SegResNet, under MONAI's sliding-window inference."""

import argparse
import time

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet
from torch.export import Dim

import castiron

CHANNELS = 4
WINDOWS_AT_ONCE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=64, help="its side, a multiple of 8")
    side = parser.parse_args().window

    torch.manual_seed(0)
    model = SegResNet(init_filters=16, in_channels=CHANNELS, out_channels=3).eval()
    volume = torch.randn(1, CHANNELS, side, side * 3 // 2, side * 2)
    print("The weights and the volume are random; load your own to get a real segmentation.")

    # The volume takes six windows, so the last batch is smaller: the batch must be dynamic.
    window = torch.randn(1, CHANNELS, side, side, side)
    batch = Dim("batch", min=1, max=WINDOWS_AT_ONCE)
    castiron.compile(model, (window,), dynamic_shapes=({0: batch},)).save("segresnet.iron")
    program = castiron.load("segresnet.iron")
    print(program)

    # Given torch tensors, a program returns torch tensors, so it stands in for the model.
    results = {}
    for name, predictor in (("castiron", program), ("PyTorch", model)):
        start = time.perf_counter()
        with torch.no_grad():
            results[name] = sliding_window_inference(volume, side, WINDOWS_AT_ONCE, predictor)
        print(f"{name}: {time.perf_counter() - start:.2f} s for {list(results[name].shape)}")
    error = (results["castiron"] - results["PyTorch"]).abs().max() / results["PyTorch"].abs().max()
    print(f"Error against PyTorch: {error:.1e}")


if __name__ == "__main__":
    main()
