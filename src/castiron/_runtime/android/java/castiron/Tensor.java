package castiron;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A dense, row-major tensor in a direct buffer, which the garbage collector frees. */
public final class Tensor {
  private final DType dtype;
  private final long[] shape;
  final ByteBuffer data; // just the elements

  /** A view of the start of `memory`, which is large enough. */
  Tensor(ByteBuffer memory, DType dtype, long[] shape) {
    ByteBuffer rest = memory.slice();
    rest.limit((int) bytes(dtype, shape));
    this.dtype = dtype;
    this.shape = shape;
    data = rest.slice();
  }

  public static Tensor zeros(DType dtype, long... shape) {
    long[] sizes = shape.clone();
    return new Tensor(Native.allocate(bytes(dtype, sizes)), dtype, sizes);
  }

  /**
   * Shares the memory of a direct, writable buffer, from its position on. Write the elements in
   * {@link ByteOrder#nativeOrder}.
   */
  public static Tensor wrap(ByteBuffer buffer, DType dtype, long... shape) {
    long[] sizes = shape.clone();
    if (!buffer.isDirect() || buffer.isReadOnly()) {
      throw CastironException.badInput(
          "a tensor needs a writable buffer from ByteBuffer.allocateDirect");
    }
    long bytes = bytes(dtype, sizes);
    if (buffer.remaining() < bytes) {
      throw CastironException.badInput(
          describe(dtype, sizes) + " needs " + bytes + " bytes, got " + buffer.remaining());
    }
    return new Tensor(buffer, dtype, sizes);
  }

  /** Copies the values, as each other {@code of} does. */
  public static Tensor of(float[] values, long... shape) {
    Tensor tensor = holding(values.length, DType.FLOAT32, shape);
    tensor.getBuffer().asFloatBuffer().put(values);
    return tensor;
  }

  public static Tensor of(long[] values, long... shape) {
    Tensor tensor = holding(values.length, DType.INT64, shape);
    tensor.getBuffer().asLongBuffer().put(values);
    return tensor;
  }

  public static Tensor of(int[] values, long... shape) {
    Tensor tensor = holding(values.length, DType.INT32, shape);
    tensor.getBuffer().asIntBuffer().put(values);
    return tensor;
  }

  /** Of UINT8, as an image's bytes are. */
  public static Tensor of(byte[] values, long... shape) {
    Tensor tensor = holding(values.length, DType.UINT8, shape);
    tensor.getBuffer().put(values);
    return tensor;
  }

  public DType getDtype() {
    return dtype;
  }

  public long[] getShape() {
    return shape.clone();
  }

  /** The number of elements. */
  public int getSize() {
    return data.capacity() / dtype.getBytes();
  }

  /** A new view of the elements, in native byte order, to read or write those of any type. */
  public ByteBuffer getBuffer() {
    return data.duplicate().order(ByteOrder.nativeOrder());
  }

  public float[] toFloatArray() {
    float[] values = new float[getSize()];
    bufferOf(DType.FLOAT32).asFloatBuffer().get(values);
    return values;
  }

  public long[] toLongArray() {
    long[] values = new long[getSize()];
    bufferOf(DType.INT64).asLongBuffer().get(values);
    return values;
  }

  public int[] toIntArray() {
    int[] values = new int[getSize()];
    bufferOf(DType.INT32).asIntBuffer().get(values);
    return values;
  }

  /** Of a UINT8 tensor. */
  public byte[] toByteArray() {
    byte[] values = new byte[getSize()];
    bufferOf(DType.UINT8).get(values);
    return values;
  }

  /** As "FLOAT32[1, 3]". */
  @Override
  public String toString() {
    return describe(dtype, shape);
  }

  boolean overlaps(Tensor other) {
    long ours = Native.address(data);
    long theirs = Native.address(other.data);
    long end = Math.min(ours + data.capacity(), theirs + other.data.capacity());
    return Math.max(ours, theirs) < end;
  }

  private ByteBuffer bufferOf(DType wanted) {
    if (dtype != wanted) {
      throw CastironException.badInput("the tensor holds " + dtype + ", not " + wanted);
    }
    return getBuffer();
  }

  private static Tensor holding(int count, DType dtype, long[] shape) {
    long needed = bytes(dtype, shape) / dtype.getBytes();
    if (needed != count) {
      throw CastironException.badInput(
          describe(dtype, shape) + " needs " + needed + " values, got " + count);
    }
    return zeros(dtype, shape);
  }

  private static long bytes(DType dtype, long[] shape) {
    double bytes = dtype.getBytes(); // exact wherever it is small enough
    for (long size : shape) {
      if (size < 0) {
        throw CastironException.badInput(describe(dtype, shape) + " has a negative size");
      }
      bytes = Math.min(bytes * size, Long.MAX_VALUE);
    }
    if (bytes > Integer.MAX_VALUE) {
      throw CastironException.badInput(describe(dtype, shape) + " is too large for a Java buffer");
    }
    return (long) bytes;
  }

  private static String describe(DType dtype, long[] shape) {
    return dtype + Arrays.toString(shape);
  }
}
