import castiron.CastironException;
import castiron.CastironException.Status;
import castiron.DType;
import castiron.Method;
import castiron.Port;
import castiron.Program;
import castiron.Tensor;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;

/** Uses the binding as an app would. It takes the sample file, a compiled one and an old one. */
public final class Checks {
  public static void main(String[] args) throws Exception {
    loading(Paths.get(args[0]));
    try (Program program = Program.load(args[0], 3)) {
      describing(program);
      shapes(program);
      state(program);
      mistakes(program);
      cancelling(program);
    }
    tensors();
    try (Program compiled = Program.load(args[1])) {
      System.out.println(Arrays.toString(compiled.run(floats(3, -1, 2))[0].toFloatArray()));
    }
    refused(Status.WRONG_CPU, "compile the model again", () -> Program.load(args[2]));
  }

  static void loading(Path path) throws Exception {
    byte[] bytes = Files.readAllBytes(path);
    ByteBuffer direct = ByteBuffer.allocateDirect(bytes.length + 3);
    direct.position(3);
    direct.duplicate().put(bytes);
    ByteBuffer mapped;
    try (FileChannel channel = FileChannel.open(path)) {
      mapped = channel.map(FileChannel.MapMode.READ_ONLY, 0, channel.size());
    }
    Program[] programs = {
      Program.load(path.toString()),
      Program.load(ByteBuffer.wrap(bytes), 1),
      Program.load(direct),
      Program.load(direct.asReadOnlyBuffer()),
      Program.load(mapped)
    };
    same(direct.position(), 3);
    direct.put(new byte[bytes.length]);
    for (Program program : programs) {
      try (Program copy = program.copy(2)) {
        Tensor y = affine(program);
        program.close();
        program.close();
        program.cancel();
        System.gc();
        same(affine(copy).toFloatArray(), y.toFloatArray());
        same(copy.getThreads(), 2);
      }
      try {
        affine(program);
        throw new AssertionError("it ran once it was closed");
      } catch (IllegalStateException expected) {
        same(expected.getMessage(), "the program is closed");
      }
    }
    String gone = "gone \uD83D\uDE00";
    refused(Status.UNREADABLE, gone + ": cannot", () -> Program.load(gone));
    refused(Status.FOREIGN, "not a .iron", () -> Program.load(ByteBuffer.allocate(99)));
    refused(Status.FOREIGN, "flip", () -> Program.load(direct));
    refused(Status.DAMAGED, "truncated", () -> Program.load(ByteBuffer.wrap(bytes, 0, 500)));
    badInput("null character", () -> Program.load(path + "\0x"));
    badInput("negative", () -> Program.load(path.toString(), -1));
    badInput("at most 1024", () -> Program.load(path.toString(), 5000));
  }

  static Tensor affine(Program program) {
    float[] x = new float[8 * 16];
    x[16 + 15] = 2;
    Tensor y = program.run(Tensor.of(x, 8, 16))[0];
    same(y.toString(), "FLOAT32[8, 16]");
    same(new float[] {y.toFloatArray()[0], y.toFloatArray()[16 + 15]}, new float[] {-1, 33});
    return y;
  }

  static void describing(Program program) {
    same(program.getTarget(), "baseline");
    same(program.getThreads(), 3);
    same(program.getAttachment("note"), new byte[] {'a', 0, 'b'});
    same(program.getAttachment("other"), null);
    same(
        program.getMethods().get(1).toString(),
        "gather[index: INT64[0..1000], bias: FLOAT32[0..1000]] -> [y: FLOAT32[0..1000]]");
    Port found = program.getMethod("positives").getOutputs().get(0);
    same(new long[][] {found.getMinShape(), found.getMaxShape()}, new long[][] {{2, 0}, {2, 8}});
    same(found.isDynamic() && !found.isWritten(), true);
  }

  static void shapes(Program program) {
    Method gather = program.getMethod("gather");
    same(gather.run(longs(3, 0), floats(1, 2))[0].toFloatArray(), new float[] {5, 3});
    same(gather.run(longs(), floats())[0].toString(), "FLOAT32[0]");
    Tensor[] room = {Tensor.zeros(DType.FLOAT32, 1000)};
    same(gather.runInto(room, longs(2), floats(1))[0].toFloatArray(), new float[] {4});
    same(room[0].toFloatArray()[0], 4f);
    Tensor found = program.getMethod("positives").run(Tensor.of(new int[] {-1, 5, 0, 7}, 4))[0];
    same(found.toString(), "INT32[2, 2]");
    same(found.toIntArray(), new int[] {1, 3, 5, 7});
    Tensor moves = program.getMethod("collatz").run(Tensor.of(new long[] {27}))[0];
    same(moves.toLongArray(), new long[] {111});
  }

  static void state(Program program) {
    Method accumulate = program.getMethod("accumulate");
    Tensor x = floats(1, 2, 3, 4);
    float[] first = accumulate.run(x)[0].toFloatArray();
    same(Arrays.equals(x.toFloatArray(), new float[] {1, 2, 3, 4}), false);
    same(Arrays.equals(accumulate.run(floats(1, 2, 3, 4))[0].toFloatArray(), first), false);
    program.reset();
    program.seed(7);
    same(accumulate.run(floats(1, 2, 3, 4))[0].toFloatArray(), first);
  }

  static void mistakes(Program program) {
    Method gather = program.getMethod("gather");
    Tensor x = floats(1);
    refused(Status.FAULT, "gather.0 (model.py:10): an index", () -> gather.run(longs(-1), x));
    badInput("equally long", () -> gather.run(longs(1, 2), x));
    badInput("got [1001]", () -> gather.run(Tensor.zeros(DType.INT64, 1001), x));
    badInput("needs index: INT64[0..1000], got FLOAT32[1]", () -> gather.run(x, x));
    badInput("got INT64[1, 1]", () -> gather.run(Tensor.zeros(DType.INT64, 1, 1), x));
    badInput("needs the inputs", () -> gather.run(x));
    badInput("null", () -> gather.run(null, x));
    badInput("needs the outputs", () -> gather.runInto(new Tensor[0], longs(1), x));
    badInput("needs 4 bytes, got 0", () -> gather.runInto(new Tensor[] {floats()}, longs(1), x));
    badInput("share memory", () -> gather.runInto(new Tensor[] {x}, longs(1), x));
    badInput("the file has [affine, gather", () -> program.getMethod("other"));
    ByteBuffer odd = ByteBuffer.allocateDirect(9);
    odd.position(1);
    badInput("aligned", () -> gather.run(Tensor.wrap(odd, DType.INT64, 1), x));
  }

  /** The handshake stays in native code until its second flag is set. */
  static void cancelling(Program program) throws Exception {
    Tensor flags = longs(0, 0);
    Runnable call = () -> program.getMethod("handshake").run(flags);
    CompletableFuture<Void> done =
        CompletableFuture.runAsync(() -> refused(Status.CANCELLED, "cancelled", call));
    while (flags.toLongArray()[0] == 0 && !done.isDone()) {
      Thread.sleep(1);
    }
    program.cancel();
    try (Program copy = program.copy()) {
      affine(copy);
    }
    flags.getBuffer().putLong(8, 1);
    program.close();
    done.get();
  }

  static void tensors() {
    ByteBuffer buffer = ByteBuffer.allocateDirect(4);
    Tensor.wrap(buffer, DType.UINT8, 2, 2).getBuffer().put(3, (byte) 9);
    same(buffer.get(3), (byte) 9);
    same(Tensor.of(new byte[] {1, -1}, 2).toByteArray(), new byte[] {1, -1});
    badInput("needs 6 values, got 5", () -> Tensor.of(new float[5], 2, 3));
    badInput("negative", () -> Tensor.of(new float[1], -1, -1));
    badInput("too large", () -> Tensor.zeros(DType.INT8, 1L << 32, 1L << 32));
    badInput("needs 8 bytes, got 4", () -> Tensor.wrap(buffer, DType.INT64));
    badInput("allocateDirect", () -> Tensor.wrap(ByteBuffer.allocate(8), DType.INT64));
    badInput("writable", () -> Tensor.wrap(buffer.asReadOnlyBuffer(), DType.BOOL));
    badInput("holds INT64, not FLOAT32", () -> longs(1).toFloatArray());
  }

  static Tensor floats(float... values) {
    return Tensor.of(values, values.length);
  }

  static Tensor longs(long... values) {
    return Tensor.of(values, values.length);
  }

  static void same(Object got, Object want) {
    Object[] ours = {got};
    if (!Arrays.deepEquals(ours, new Object[] {want})) {
      throw new AssertionError("got " + Arrays.deepToString(ours));
    }
  }

  static void badInput(String words, Runnable action) {
    refused(Status.BAD_INPUT, words, action);
  }

  static void refused(Status status, String words, Runnable action) {
    try {
      action.run();
    } catch (CastironException failure) {
      if (failure.getStatus() == status && failure.getMessage().contains(words)) {
        return;
      }
      throw failure;
    }
    throw new AssertionError("nothing said: " + words);
  }
}
