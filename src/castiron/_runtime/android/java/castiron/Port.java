package castiron;

import java.util.Arrays;

/** An input or an output of a method. */
public final class Port {
  private final String name;
  private final DType dtype;
  private final boolean written;
  private final long[] minShape;
  private final long[] maxShape;

  Port(String name, long handle, int method, int index) {
    long[] facts = Native.portFacts(handle, method, index);
    this.name = name;
    dtype = DType.values()[(int) facts[0] - 1];
    written = facts[1] != 0;
    minShape = new long[(int) facts[2]];
    maxShape = new long[minShape.length];
    for (int axis = 0; axis < minShape.length; axis++) {
      long[] bounds = Native.portBounds(handle, method, index, axis);
      minShape[axis] = bounds[0];
      maxShape[axis] = bounds[1];
    }
  }

  /** A nested one is named by its path, as "1.boxes". */
  public String getName() {
    return name;
  }

  public DType getDtype() {
    return dtype;
  }

  public int getRank() {
    return minShape.length;
  }

  public long[] getMinShape() {
    return minShape.clone();
  }

  public long[] getMaxShape() {
    return maxShape.clone();
  }

  public boolean isDynamic() {
    return !Arrays.equals(minShape, maxShape);
  }

  /** Whether it is an input that the model changes in place. */
  public boolean isWritten() {
    return written;
  }

  /** As "x: FLOAT32[1..8, 3]". */
  @Override
  public String toString() {
    String[] sizes = new String[minShape.length];
    for (int axis = 0; axis < sizes.length; axis++) {
      sizes[axis] = (minShape[axis] < maxShape[axis] ? minShape[axis] + ".." : "") + maxShape[axis];
    }
    return name + ": " + dtype + Arrays.toString(sizes);
  }
}
