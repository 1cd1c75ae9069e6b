package castiron;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/** The functions of jni.c. Those that can fail return what {@link #check} takes. */
final class Native {
  static {
    System.loadLibrary("castiron");
  }

  private static final int ALIGNMENT = 64;

  private Native() {}

  static native long address(ByteBuffer buffer);

  static native byte[] loadFile(ByteBuffer path, int threads, long[] handle);

  static native byte[] loadMemory(ByteBuffer file, int threads, long[] handle);

  static native byte[] copy(long original, int threads, long[] handle);

  static native void free(long handle);

  static native void cancel(long handle);

  static native void reset(long handle);

  static native byte[] seed(long handle, long seed);

  static native byte[] target(long handle);

  static native int threads(long handle);

  static native byte[] attachment(long handle, ByteBuffer name);

  /** Null past the last. */
  static native byte[] methodName(long handle, int method);

  static native int inputCount(long handle, int method);

  /** Null past the last. The inputs come first. */
  static native byte[] portName(long handle, int method, int port);

  /** The dtype, whether it is written, and the rank. */
  static native long[] portFacts(long handle, int method, int port);

  static native long[] portBounds(long handle, int method, int port, int axis);

  /** `shapes` has every dimension of every port. With no `buffers`, it only sets the outputs'. */
  static native byte[] call(long handle, int method, ByteBuffer[] buffers, long[] shapes);

  static void check(byte[] failure) {
    if (failure != null) {
      String message = new String(failure, 1, failure.length - 1, StandardCharsets.UTF_8);
      throw new CastironException(CastironException.Status.values()[failure[0] - 1], message);
    }
  }

  static String decode(byte[] text) {
    return new String(text, StandardCharsets.UTF_8);
  }

  /** As a C string. */
  static ByteBuffer encode(String text) {
    if (text.indexOf('\0') >= 0) {
      throw CastironException.badInput("a name or path cannot hold a null character");
    }
    byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
    return ByteBuffer.allocateDirect(bytes.length + 1).put(bytes);
  }

  /** Zeroed and direct, and aligned to a cache line. */
  static ByteBuffer allocate(long bytes) {
    if (bytes > Integer.MAX_VALUE - 2 * ALIGNMENT) {
      throw CastironException.badInput("a Java buffer cannot hold " + bytes + " bytes");
    }
    ByteBuffer wide = ByteBuffer.allocateDirect((int) bytes + ALIGNMENT);
    int start = (int) (-address(wide) & (ALIGNMENT - 1));
    wide.limit(start + (int) bytes).position(start);
    return wide.slice();
  }
}
