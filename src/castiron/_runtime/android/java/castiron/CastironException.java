package castiron;

/** A failure to load or to run. If a layer failed, the message names it and its source line. */
public final class CastironException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** The failures of {@code castiron_status}, in its order. castiron.h explains each. */
  public enum Status {
    UNREADABLE,
    FOREIGN,
    DAMAGED,
    NEWER,
    WRONG_CPU,
    NO_MEMORY,
    BAD_INPUT,
    FAULT,
    NO_DELEGATE,
    CANCELLED,
    NO_GPU,
    GPU_FAILED
  }

  private final Status status;

  CastironException(Status status, String message) {
    super(message);
    this.status = status;
  }

  static CastironException badInput(String message) {
    return new CastironException(Status.BAD_INPUT, message);
  }

  public Status getStatus() {
    return status;
  }
}
