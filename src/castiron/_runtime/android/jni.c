// The native methods of Native.java, whose callers check every argument first. No Java class is
// looked up here, so an app's shrinker needs no rules. Text crosses as UTF-8, which JNI's strings
// are not.
#include <stdlib.h>
#include <string.h>

#include "castiron.h"
#include "jni_functions.h"
#include "message.h"

#define NATIVE(result, name, ...)                  \
  CASTIRON_API result Java_castiron_Native_##name( \
      JNIEnv *env __attribute__((unused)), jobject type __attribute__((unused)), __VA_ARGS__)

static castiron_program *program_at(jlong handle) { return (castiron_program *)(intptr_t)handle; }

static const castiron_port *port_at(jlong handle, jint method, jint port) {
  return castiron_get_port(program_at(handle), (uint32_t)method, (uint32_t)port);
}

// Where these two return NULL, Java throws an OutOfMemoryError.
static jobject new_bytes(JNIEnv *env, const void *data, uint64_t bytes) {
  jobject array = NewByteArray(env, bytes < INT32_MAX ? (jint)bytes : INT32_MAX);
  if (array) SetByteArrayRegion(env, array, 0, (jint)bytes, data);
  return array;
}

static jobject new_longs(JNIEnv *env, const jlong *numbers, jint count) {
  jobject array = NewLongArray(env, count);
  if (array) SetLongArrayRegion(env, array, 0, count, numbers);
  return array;
}

static jobject new_text(JNIEnv *env, const char *text) {
  return new_bytes(env, text, strlen(text));
}

// NULL for success, or else the status in one byte and then the message.
static jobject failure(JNIEnv *env, castiron_status status, const castiron_message *message) {
  if (status == CASTIRON_OK) return NULL;
  char report[1 + sizeof message->text] = {(char)status};
  size_t length = strlen(message->text);
  memcpy(report + 1, message->text, length);
  return new_bytes(env, report, 1 + length);
}

NATIVE(jlong, address, jobject buffer) { return (intptr_t)GetDirectBufferAddress(env, buffer); }

// ---- Programs

static castiron_options with_threads(jint threads) {
  return (castiron_options){.size = sizeof(castiron_options), .threads = (uint64_t)threads};
}

static void hand_over(JNIEnv *env, castiron_program *program, jobject handle) {
  SetLongArrayRegion(env, handle, 0, 1, &(jlong){(intptr_t)program});
}

NATIVE(jobject, loadFile, jobject path, jint threads, jobject handle) {
  castiron_options options = with_threads(threads);
  castiron_program *program;
  castiron_message message;
  castiron_status status =
      castiron_load_file(GetDirectBufferAddress(env, path), &options, &program, &message);
  hand_over(env, program, handle);
  return failure(env, status, &message);
}

NATIVE(jobject, loadMemory, jobject file, jint threads, jobject handle) {
  castiron_options options = with_threads(threads);
  castiron_program *program;
  castiron_message message;
  castiron_status status = castiron_load_memory(GetDirectBufferAddress(env, file),
                                                (size_t)GetDirectBufferCapacity(env, file),
                                                &options, &program, &message);
  hand_over(env, program, handle);
  return failure(env, status, &message);
}

NATIVE(jobject, copy, jlong original, jint threads, jobject handle) {
  castiron_options options = with_threads(threads);
  castiron_program *program;
  castiron_message message;
  castiron_status status = castiron_clone(program_at(original), &options, &program, &message);
  hand_over(env, program, handle);
  return failure(env, status, &message);
}

NATIVE(void, free, jlong handle) { castiron_free(program_at(handle)); }

NATIVE(void, cancel, jlong handle) { castiron_cancel(program_at(handle)); }

NATIVE(void, reset, jlong handle) { castiron_reset(program_at(handle)); }

NATIVE(jobject, seed, jlong handle, jlong seed) {
  castiron_message message;
  return failure(env, castiron_seed(program_at(handle), (uint64_t)seed, &message), &message);
}

// ---- What a program holds

NATIVE(jobject, target, jlong handle) {
  return new_text(env, castiron_get_info(program_at(handle))->target);
}

NATIVE(jint, threads, jlong handle) { return (jint)castiron_get_info(program_at(handle))->threads; }

NATIVE(jobject, attachment, jlong handle, jobject name) {
  uint64_t bytes;
  const void *data =
      castiron_get_attachment(program_at(handle), GetDirectBufferAddress(env, name), &bytes);
  return data ? new_bytes(env, data, bytes) : NULL;
}

NATIVE(jobject, methodName, jlong handle, jint method) {
  const castiron_method *found = castiron_get_method(program_at(handle), (uint32_t)method);
  return found ? new_text(env, found->name) : NULL;
}

NATIVE(jint, inputCount, jlong handle, jint method) {
  return (jint)castiron_get_method(program_at(handle), (uint32_t)method)->input_count;
}

NATIVE(jobject, portName, jlong handle, jint method, jint port) {
  const castiron_port *found = port_at(handle, method, port);
  return found ? new_text(env, found->name) : NULL;
}

NATIVE(jobject, portFacts, jlong handle, jint method, jint port) {
  const castiron_port *found = port_at(handle, method, port);
  return new_longs(env, (jlong[]){found->dtype, found->written, found->rank}, 3);
}

NATIVE(jobject, portBounds, jlong handle, jint method, jint port, jint axis) {
  const castiron_dim *dim = &port_at(handle, method, port)->dims[axis];
  return new_longs(env, (jlong[]){dim->lower, dim->upper}, 2);
}

// ---- Calls

static void take_buffer(JNIEnv *env, castiron_tensor *tensor, jobject buffer) {
  tensor->data = GetDirectBufferAddress(env, buffer);
  tensor->bytes = (uint64_t)GetDirectBufferCapacity(env, buffer);
  DeleteLocalRef(env, buffer);  // its array keeps it alive
}

NATIVE(jobject, call, jlong handle, jint method, jobject buffers, jobject shapes) {
  castiron_message message;
  jint count = 0, size_count = GetArrayLength(env, shapes);
  while (port_at(handle, method, count)) count++;
  // The sizes follow the tensors. One more byte, since calloc may return NULL for none.
  castiron_tensor *tensors =
      calloc(1, (size_t)count * sizeof *tensors + (size_t)size_count * sizeof(int64_t) + 1);
  if (!tensors) return failure(env, fail(&message, CASTIRON_NO_MEMORY, "out of memory"), &message);
  int64_t *sizes = (int64_t *)(tensors + count), *shape = sizes;
  GetLongArrayRegion(env, shapes, 0, size_count, sizes);
  for (jint i = 0; i < count; shape += port_at(handle, method, i++)->rank) {
    tensors[i].shape = shape;
    if (buffers) take_buffer(env, &tensors[i], GetObjectArrayElement(env, buffers, i));
  }
  castiron_call call = {.size = sizeof call,
                        .method = (uint32_t)method,
                        .tensor_count = (uint32_t)count,
                        .tensors = tensors};
  castiron_status status =
      (buffers ? castiron_run : castiron_bind)(program_at(handle), &call, &message);
  SetLongArrayRegion(env, shapes, 0, size_count, sizes);
  free(tensors);
  return failure(env, status, &message);
}
