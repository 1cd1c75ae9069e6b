package castiron;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;

/** One of a program's functions. All of them share the program's state. */
public final class Method {
  private final Program program;
  private final int index;
  private final String name;
  private final int inputCount;
  private final List<Port> ports = new ArrayList<>();
  private final List<Integer> starts = new ArrayList<>(); // of each shape, and then the end

  Method(String name, Program program, long handle, int index) {
    this.program = program;
    this.index = index;
    this.name = name;
    inputCount = Native.inputCount(handle, index);
    starts.add(0);
    for (byte[] text; (text = Native.portName(handle, index, ports.size())) != null; ) {
      Port port = new Port(Native.decode(text), handle, index, ports.size());
      starts.add(starts.get(ports.size()) + port.getRank());
      ports.add(port);
    }
  }

  public String getName() {
    return name;
  }

  public List<Port> getInputs() {
    return Collections.unmodifiableList(ports.subList(0, inputCount));
  }

  public List<Port> getOutputs() {
    return Collections.unmodifiableList(ports.subList(inputCount, ports.size()));
  }

  /** Takes a tensor for each input, and returns a new one for each output. */
  public Tensor[] run(Tensor... inputs) {
    Tensor[] tensors = withRoomForOutputs(inputs);
    long[] shapes = shapesOf(tensors);
    program.call(index, null, shapes);
    for (int i = inputCount; i < tensors.length; i++) {
      tensors[i] = Tensor.zeros(ports.get(i).getDtype(), shapeAt(shapes, i));
    }
    return call(tensors, shapes);
  }

  /**
   * The same, in the memory of `outputs`, so that a loop allocates no buffers. Each needs room for
   * its result, which its port's largest shape always gives. It returns views of their starts.
   */
  public Tensor[] runInto(Tensor[] outputs, Tensor... inputs) {
    Tensor[] tensors = withRoomForOutputs(inputs);
    checkCount("outputs", getOutputs(), outputs);
    System.arraycopy(outputs, 0, tensors, inputCount, outputs.length);
    return call(tensors, shapesOf(tensors));
  }

  @Override
  public String toString() {
    return name + getInputs() + " -> " + getOutputs();
  }

  private Tensor[] withRoomForOutputs(Tensor[] inputs) {
    checkCount("inputs", getInputs(), inputs);
    return Arrays.copyOf(inputs, ports.size());
  }

  private void checkCount(String role, List<Port> wanted, Tensor[] given) {
    if (given.length != wanted.size() || Arrays.asList(given).contains(null)) {
      throw CastironException.badInput(
          name + " needs the " + role + " " + wanted + ", got " + Arrays.toString(given));
    }
  }

  /** The inputs' dimensions in a row, with room for the outputs'. */
  private long[] shapesOf(Tensor[] tensors) {
    long[] shapes = new long[starts.get(ports.size())];
    for (int i = 0; i < inputCount; i++) {
      long[] shape = tensors[i].getShape();
      if (shape.length != ports.get(i).getRank()) {
        throw unsuited(i, tensors[i]);
      }
      System.arraycopy(shape, 0, shapes, starts.get(i), shape.length);
    }
    return shapes;
  }

  private long[] shapeAt(long[] shapes, int port) {
    return Arrays.copyOfRange(shapes, starts.get(port), starts.get(port + 1));
  }

  private Tensor[] call(Tensor[] tensors, long[] shapes) {
    ByteBuffer[] buffers = new ByteBuffer[tensors.length];
    for (int i = 0; i < tensors.length; i++) {
      if (tensors[i].getDtype() != ports.get(i).getDtype()) {
        throw unsuited(i, tensors[i]);
      }
      if (i >= inputCount || ports.get(i).isWritten()) {
        checkApart(tensors, i);
      }
      buffers[i] = tensors[i].data;
    }
    program.call(index, buffers, shapes);
    Tensor[] results = new Tensor[tensors.length - inputCount];
    for (int i = inputCount; i < tensors.length; i++) {
      results[i - inputCount] = new Tensor(buffers[i], tensors[i].getDtype(), shapeAt(shapes, i));
    }
    return results;
  }

  private void checkApart(Tensor[] tensors, int written) {
    for (int i = 0; i < tensors.length; i++) {
      if (i != written && tensors[i].overlaps(tensors[written])) {
        String both = ports.get(written).getName() + "' and '" + ports.get(i).getName();
        throw CastironException.badInput("'" + both + "' cannot share memory, as one is written");
      }
    }
  }

  private CastironException unsuited(int port, Tensor given) {
    return CastironException.badInput(name + " needs " + ports.get(port) + ", got " + given);
  }
}
