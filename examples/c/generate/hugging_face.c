// tokenizer.h over Hugging Face's `tokenizers`. That has no C API, so this embeds its Python one:
//
//   flags="$(pkg-config --cflags --libs castiron) $(python3-config --includes --ldflags --embed)"
//   cc generate.c hugging_face.c $flags -o generate
//   ./generate llm.iron "Once upon a time" 32
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tokenizer.h"

// A `tokenizer` is the library's Tokenizer object.
static PyObject *object_of(const tokenizer *self) { return (PyObject *)self; }

// Takes over `owner`, which may be NULL after an error.
static PyObject *attribute_of(PyObject *owner, const char *name) {
  PyObject *found = owner ? PyObject_GetAttrString(owner, name) : NULL;
  Py_XDECREF(owner);
  return found;
}

static int64_t failure(void) {
  PyErr_Print();
  return -1;
}

tokenizer *tokenizer_open(const char *json, size_t bytes) {
  Py_InitializeEx(0);
  PyObject *type = attribute_of(PyImport_ImportModule("tokenizers"), "Tokenizer");
  PyObject *self =
      type ? PyObject_CallMethod(type, "from_str", "s#", json, (Py_ssize_t)bytes) : NULL;
  Py_XDECREF(type);
  if (!self) {
    PyErr_Print();
    return NULL;
  }
  Py_XDECREF(PyObject_CallMethod(self, "no_truncation", NULL));
  Py_XDECREF(PyObject_CallMethod(self, "no_padding", NULL));
  return (tokenizer *)self;
}

void tokenizer_close(tokenizer *self) {
  Py_DECREF(object_of(self));
  Py_Finalize();
}

int64_t tokenizer_encode(const tokenizer *self, const char *text, int64_t *tokens, size_t room) {
  PyObject *ids = attribute_of(PyObject_CallMethod(object_of(self), "encode", "s", text), "ids");
  if (!ids) return failure();
  Py_ssize_t count = PyList_Size(ids);
  for (Py_ssize_t i = 0; i < count && (size_t)i < room; i++) {
    tokens[i] = PyLong_AsLongLong(PyList_GetItem(ids, i));
  }
  Py_DECREF(ids);
  return count;
}

int64_t tokenizer_decode(const tokenizer *self, const int64_t *tokens, size_t count, char *text,
                         size_t room) {
  PyObject *ids = PyList_New((Py_ssize_t)count);
  if (!ids) return failure();
  for (size_t i = 0; i < count; i++)
    PyList_SetItem(ids, (Py_ssize_t)i, PyLong_FromLongLong(tokens[i]));
  PyObject *decoded = PyObject_CallMethod(object_of(self), "decode", "N", ids);
  Py_ssize_t length;
  const char *bytes = decoded ? PyUnicode_AsUTF8AndSize(decoded, &length) : NULL;
  if (bytes && room) memcpy(text, bytes, (size_t)length < room ? (size_t)length : room);
  Py_XDECREF(decoded);
  return bytes ? length : failure();
}
