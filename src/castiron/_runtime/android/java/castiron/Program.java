package castiron;

import java.io.Closeable;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/**
 * A loaded .iron file, with its own memory, state and threads, which only {@link #close} frees.
 *
 * <p>Any thread may use it, and calls take turns. A failure is a {@link CastironException}, and a
 * use after closing is an {@link IllegalStateException}.
 */
public final class Program implements Closeable {
  // The buffers that the library reads in place, by handle. A field would not do: an object can be
  // collected while one of its methods is still in native code.
  private static final Map<Long, ByteBuffer> FILES = new ConcurrentHashMap<>();

  private final Object turn = new Object(); // held during a call
  private final Object life = new Object(); // held by what need not wait for a call
  private long handle; // closing takes both locks to make it 0

  private final List<Method> methods = new ArrayList<>();
  private final String target;
  private final int threads;

  private Program(long handle, ByteBuffer file) {
    this.handle = handle;
    if (file != null) {
      FILES.put(handle, file);
    }
    target = Native.decode(Native.target(handle));
    threads = Native.threads(handle);
    for (byte[] name; (name = Native.methodName(handle, methods.size())) != null; ) {
      methods.add(new Method(Native.decode(name), this, handle, methods.size()));
    }
  }

  /** With a thread for each big core. */
  public static Program load(String path) {
    return load(path, 0);
  }

  /** `threads` counts the caller's, and 0 is the default. */
  public static Program load(String path, int threads) {
    long[] handle = new long[1];
    Native.check(Native.loadFile(Native.encode(path), checked(threads), handle));
    return new Program(handle[0], null);
  }

  public static Program load(ByteBuffer file) {
    return load(file, 0);
  }

  /**
   * Loads the buffer's remaining bytes. One that is direct and read-only, as a mapped file is, must
   * never change, since it may be read in place. Any other is copied.
   */
  public static Program load(ByteBuffer file, int threads) {
    if (!file.hasRemaining()) {
      throw new CastironException(
          CastironException.Status.FOREIGN, "the buffer has no bytes left; rewind or flip it");
    }
    ByteBuffer kept = file.slice();
    if (!kept.isDirect() || !kept.isReadOnly()) {
      kept = Native.allocate(kept.remaining()).put(kept);
    }
    long[] handle = new long[1];
    Native.check(Native.loadMemory(kept, checked(threads), handle));
    return new Program(handle[0], kept);
  }

  /** Shares the code and weights, starts from the initial state, and may run beside this one. */
  public Program copy() {
    return copy(threads);
  }

  public Program copy(int threads) {
    synchronized (life) {
      long[] made = new long[1];
      Native.check(Native.copy(open(), checked(threads), made));
      return new Program(made[0], FILES.get(handle));
    }
  }

  /** That of the code which was chosen for this CPU. */
  public String getTarget() {
    return target;
  }

  public int getThreads() {
    return threads;
  }

  public List<Method> getMethods() {
    return Collections.unmodifiableList(methods);
  }

  public Method getMethod(String name) {
    List<String> names = new ArrayList<>();
    for (Method method : methods) {
      if (method.getName().equals(name)) {
        return method;
      }
      names.add(method.getName());
    }
    throw CastironException.badInput("there is no method '" + name + "'; the file has " + names);
  }

  /** A copy of what travels in the file under `name`, or null. */
  public byte[] getAttachment(String name) {
    synchronized (life) {
      return Native.attachment(open(), Native.encode(name));
    }
  }

  /** Runs the first method, which is a module's {@code forward}. */
  public Tensor[] run(Tensor... inputs) {
    return methods.get(0).run(inputs);
  }

  /** Has the call that is under way, if there is one, throw with the status CANCELLED. */
  public void cancel() {
    synchronized (life) {
      if (handle != 0) {
        Native.cancel(handle);
      }
    }
  }

  /** Restores the initial state. A call that fails in a layer may have changed part of it. */
  public void reset() {
    synchronized (turn) {
      Native.reset(open());
    }
  }

  /** Starts the model's random draws afresh. */
  public void seed(long seed) {
    synchronized (turn) {
      Native.check(Native.seed(open(), seed));
    }
  }

  /** Waits for a call that is under way. Results and copies stay usable. */
  @Override
  public void close() {
    synchronized (turn) {
      synchronized (life) {
        FILES.remove(handle); // first, since another program may get the same handle
        Native.free(handle);
        handle = 0;
      }
    }
  }

  void call(int method, ByteBuffer[] buffers, long[] shapes) {
    synchronized (turn) {
      Native.check(Native.call(open(), method, buffers, shapes));
    }
  }

  private long open() {
    if (handle == 0) {
      throw new IllegalStateException("the program is closed");
    }
    return handle;
  }

  private static int checked(int threads) {
    if (threads < 0) {
      throw CastironException.badInput("threads cannot be negative, got " + threads);
    }
    return threads;
  }
}
