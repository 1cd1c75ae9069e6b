// The little of JNI that the binding uses, so that it builds with neither a JDK nor the NDK.
#pragma once

#include <stdint.h>

typedef int32_t jint;
typedef int64_t jlong;
typedef struct java_object *jobject;

typedef void (*const *JNIEnv)(void);  // a table of functions

// Each has the place in that table that the JNI specification gives it.
#define JNI_FUNCTION(env, place, result, ...) ((result (*)(JNIEnv *, __VA_ARGS__))(*env)[place])

static inline void DeleteLocalRef(JNIEnv *env, jobject object) {
  JNI_FUNCTION(env, 23, void, jobject)(env, object);
}

static inline jint GetArrayLength(JNIEnv *env, jobject array) {
  return JNI_FUNCTION(env, 171, jint, jobject)(env, array);
}

static inline jobject GetObjectArrayElement(JNIEnv *env, jobject array, jint index) {
  return JNI_FUNCTION(env, 173, jobject, jobject, jint)(env, array, index);
}

static inline jobject NewByteArray(JNIEnv *env, jint length) {
  return JNI_FUNCTION(env, 176, jobject, jint)(env, length);
}

static inline jobject NewLongArray(JNIEnv *env, jint length) {
  return JNI_FUNCTION(env, 180, jobject, jint)(env, length);
}

static inline void GetLongArrayRegion(JNIEnv *env, jobject array, jint first, jint count,
                                      jlong *to) {
  JNI_FUNCTION(env, 204, void, jobject, jint, jint, jlong *)(env, array, first, count, to);
}

static inline void SetByteArrayRegion(JNIEnv *env, jobject array, jint first, jint count,
                                      const void *from) {
  JNI_FUNCTION(env, 208, void, jobject, jint, jint, const void *)(env, array, first, count, from);
}

static inline void SetLongArrayRegion(JNIEnv *env, jobject array, jint first, jint count,
                                      const jlong *from) {
  JNI_FUNCTION(env, 212, void, jobject, jint, jint, const jlong *)(env, array, first, count, from);
}

static inline void *GetDirectBufferAddress(JNIEnv *env, jobject buffer) {
  return JNI_FUNCTION(env, 230, void *, jobject)(env, buffer);
}

static inline jlong GetDirectBufferCapacity(JNIEnv *env, jobject buffer) {
  return JNI_FUNCTION(env, 231, jlong, jobject)(env, buffer);
}
