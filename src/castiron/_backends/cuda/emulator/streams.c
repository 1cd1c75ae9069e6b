// Streams and events. Work waits in its stream for as long as it legally can, so that a missing
// synchronisation gives a wrong answer every time.
#include <stdlib.h>

#include "driver.h"

enum { MOST_QUEUED = 4096, EVENT_FLAGS = 7 };

#define LEGACY_STREAM ((cuda_stream)1)
#define PER_THREAD_STREAM ((cuda_stream)2)

typedef struct work {
  struct work *next;
  action *act;
  void *data;
} work;

typedef struct queue {
  struct queue *next;
  cuda_stream handle;
  bool is_blocking;  // takes turns with the legacy default stream
  work *first, *last;
  uint64_t enqueued, done;
} queue;

typedef struct {
  bool is_timed;
  mark recorded;  // of no stream, until it is recorded
  double seconds;
} event;

static queue per_thread = {.handle = PER_THREAD_STREAM, .is_blocking = true};
static queue legacy = {.handle = LEGACY_STREAM, .next = &per_thread};  // heads the list of all

static queue *queue_of(cuda_stream stream) {
  if (!stream || stream == LEGACY_STREAM) return &legacy;
  return stream == PER_THREAD_STREAM ? &per_thread : object_of(stream, STREAM);
}

cuda_result check_stream(cuda_stream stream) { return queue_of(stream) ? CUDA_OK : INVALID_HANDLE; }

static mark end_of(const queue *queue) { return (mark){queue->handle, queue->enqueued}; }

static bool is_reached(mark mark) {
  const queue *queue = queue_of(mark.stream);  // a destroyed stream has finished
  return !queue || queue->done >= mark.count;
}

static void reach(mark mark) {
  while (!is_reached(mark)) {
    queue *queue = queue_of(mark.stream);
    work *first = queue->first;
    first->act(first->data, has_fault());
    queue->first = first->next;
    queue->done++;
    free(first->data);
    free(first);
  }
}

static void append(queue *queue, action *act, void *data) {
  work *added = duplicate(&(work){NULL, act, data}, sizeof(work));
  *(queue->first ? &queue->last->next : &queue->first) = added;
  queue->last = added;
  queue->enqueued++;
}

static void await(void *awaited, bool is_cancelled) { reach(*(mark *)awaited); }

static void append_wait(queue *queue, mark awaited) {
  if (!is_reached(awaited)) append(queue, await, duplicate(&awaited, sizeof awaited));
}

static void wait_implicitly(queue *waiting) {
  if (waiting->is_blocking) append_wait(waiting, end_of(&legacy));
  if (waiting != &legacy) return;
  for (queue *other = legacy.next; other; other = other->next) {
    if (other->is_blocking) append_wait(waiting, end_of(other));
  }
}

mark enqueue(cuda_stream stream, action *act, void *data) {
  queue *queue = queue_of(stream);
  if (queue->enqueued - queue->done > MOST_QUEUED) reach(end_of(queue));
  wait_implicitly(queue);
  append(queue, act, data);
  return end_of(queue);
}

void enqueue_wait(cuda_stream stream, mark awaited) { append_wait(queue_of(stream), awaited); }

// The newest stream goes first, since it is the likeliest to have forgotten to wait for another.
void finish_all_work(void) {
  for (queue *queue = per_thread.next; queue; queue = queue->next) reach(end_of(queue));
  reach(end_of(&per_thread));
  reach(end_of(&legacy));
}

cuda_result cuCtxSynchronize(void) {
  return leave(enter(NEEDS_CONTEXT) ?: (finish_all_work(), CUDA_OK));
}

static cuda_result create_stream(cuda_stream *stream, unsigned flags) {
  if (!stream || flags > CUDA_STREAM_NON_BLOCKING) return INVALID_VALUE;
  queue *made = zeroed(sizeof *made);
  *stream = made->handle = new_handle(STREAM, made);
  made->is_blocking = !flags;
  made->next = per_thread.next;
  per_thread.next = made;
  return CUDA_OK;
}

cuda_result cuStreamCreate(cuda_stream *stream, unsigned flags) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: create_stream(stream, flags));
}

static cuda_result destroy_stream(cuda_stream stream) {
  queue *destroyed = object_of(stream, STREAM), **link = &per_thread.next;
  if (!destroyed) return INVALID_HANDLE;
  reach(end_of(destroyed));
  while (*link != destroyed) link = &(*link)->next;
  *link = destroyed->next;
  close_handle(stream);
  free(destroyed);
  return CUDA_OK;
}

cuda_result cuStreamDestroy_v2(cuda_stream stream) {
  return leave(enter(NEEDS_CONTEXT) ?: destroy_stream(stream));
}

static cuda_result synchronise(queue *queue) {
  if (queue == &legacy) wait_implicitly(queue);
  reach(end_of(queue));
  return CUDA_OK;
}

cuda_result cuStreamSynchronize(cuda_stream stream) {
  return leave(enter(NEEDS_CONTEXT) ?: check_stream(stream) ?: synchronise(queue_of(stream)));
}

static cuda_result check_event(cuda_event handle) {
  return object_of(handle, EVENT) ? CUDA_OK : INVALID_HANDLE;
}

static cuda_result wait_for_event(cuda_stream stream, const event *event, unsigned flags) {
  if (flags) return INVALID_VALUE;
  enqueue_wait(stream, event->recorded);
  return CUDA_OK;
}

cuda_result cuStreamWaitEvent(cuda_stream stream, cuda_event event, unsigned flags) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: check_stream(stream) ?: check_event(event)
               ?: wait_for_event(stream, object_of(event, EVENT), flags));
}

static cuda_result create_event(cuda_event *handle, unsigned flags) {
  if (!handle || flags > EVENT_FLAGS) return INVALID_VALUE;
  event made = {.is_timed = !(flags & CUDA_EVENT_NO_TIMING)};
  *handle = new_handle(EVENT, duplicate(&made, sizeof made));
  return CUDA_OK;
}

cuda_result cuEventCreate(cuda_event *event, unsigned flags) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: create_event(event, flags));
}

static cuda_result destroy_event(cuda_event handle) {
  free(object_of(handle, EVENT));
  close_handle(handle);
  return CUDA_OK;
}

cuda_result cuEventDestroy_v2(cuda_event event) {
  return leave(enter(NEEDS_CONTEXT) ?: check_event(event) ?: destroy_event(event));
}

static void stamp(void *handle, bool is_cancelled) {
  event *event = object_of(*(cuda_event *)handle, EVENT);
  if (event) event->seconds = seconds_now();
}

static cuda_result record(cuda_event handle, cuda_stream stream) {
  event *event = object_of(handle, EVENT);
  event->recorded = enqueue(stream, stamp, duplicate(&handle, sizeof handle));
  return CUDA_OK;
}

cuda_result cuEventRecord(cuda_event event, cuda_stream stream) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: check_stream(stream) ?: check_event(event)
               ?: record(event, stream));
}

static cuda_result synchronise_event(const event *event) {
  reach(event->recorded);
  return CUDA_OK;
}

cuda_result cuEventSynchronize(cuda_event event) {
  return leave(enter(NEEDS_CONTEXT) ?: check_event(event)
               ?: synchronise_event(object_of(event, EVENT)));
}

static cuda_result check_timed(const event *event) {
  if (!event || !event->is_timed || !event->recorded.stream) return INVALID_HANDLE;
  return is_reached(event->recorded) ? CUDA_OK : NOT_READY;
}

static cuda_result elapsed(float *milliseconds, const event *start, const event *end) {
  cuda_result result = !milliseconds ? INVALID_VALUE : check_timed(start) ?: check_timed(end);
  if (!result) *milliseconds = (float)(1e3 * (end->seconds - start->seconds));
  return result;
}

cuda_result cuEventElapsedTime(float *milliseconds, cuda_event start, cuda_event end) {
  return leave(enter(NEEDS_SOUND_CONTEXT)
                   ?: elapsed(milliseconds, object_of(start, EVENT), object_of(end, EVENT)));
}
