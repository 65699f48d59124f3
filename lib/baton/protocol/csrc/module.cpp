// The chain of block hashes, as `_hash_pages_in_python` in block_hash.py defines it.
// It uses Python's C API directly, so it builds in a second, and a router loads no kernels for it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <new>
#include <string>

#include "blake2b.h"

namespace baton {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// These two return false with a Python exception set. Neither runs Python code, so the token list cannot change.
bool pack_tokens(PyObject* const* tokens, Py_ssize_t count, char* packed) {
  for (Py_ssize_t i = 0; i < count; ++i) {
    const uint64_t token = PyLong_AsUnsignedLong(tokens[i]);
    if (token > UINT32_MAX) {
      PyErr_SetString(PyExc_ValueError, "A token id must be an unsigned 32-bit integer");
      return false;
    }
    std::memcpy(packed + 4 * i, &token, 4);
  }
  return true;
}

bool append_bytes(PyObject* bytes, std::string& message) {
  char* content;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &content, &size) < 0) return false;
  message.append(content, size);
  return true;
}

PyObject* hash_chain(std::string message, PyObject* tokens, Py_ssize_t page_size, PyObject* marked) {
  const Py_ssize_t pages = PySequence_Fast_GET_SIZE(tokens) / page_size;
  Owned hashes(PyList_New(pages));  // It may start a garbage collection, which runs Python code.
  if (!hashes) return nullptr;
  if (PySequence_Fast_GET_SIZE(tokens) / page_size != pages) {
    return PyErr_Format(PyExc_RuntimeError, "The tokens changed while they were hashed");
  }
  for (Py_ssize_t page = 0; page < pages; ++page) {
    const size_t start = message.size();
    message.resize(start + 4 * page_size);
    if (!pack_tokens(PySequence_Fast_ITEMS(tokens) + page * page_size, page_size, &message[start])) return nullptr;
    if (PyDict_GET_SIZE(marked)) {
      const Owned key(PyLong_FromSsize_t(page));
      if (!key) return nullptr;
      PyObject* marks = PyDict_GetItem(marked, key.get());
      if (marks && !append_bytes(marks, message)) return nullptr;
    }
    const blake2b::Digest digest = blake2b::digest(message);
    PyObject* hash = PyBytes_FromStringAndSize(digest.data(), digest.size());
    if (!hash) return nullptr;
    PyList_SET_ITEM(hashes.get(), page, hash);
    message.assign(digest.data(), digest.size());
  }
  return hashes.release();
}

PyObject* hash_pages(PyObject*, PyObject* arguments) {
  const char* previous;
  Py_ssize_t previous_size, page_size;
  PyObject *sequence, *marked;
  if (!PyArg_ParseTuple(arguments, "y#OnO!", &previous, &previous_size, &sequence, &page_size, &PyDict_Type, &marked)) {
    return nullptr;
  }
  if (page_size < 1) return PyErr_Format(PyExc_ValueError, "A page must hold at least one token");
  const Owned tokens(PySequence_Fast(sequence, "The tokens must be a sequence"));
  if (!tokens) return nullptr;
  try {
    return hash_chain(std::string(previous, previous_size), tokens.get(), page_size, marked);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef methods[] = {{"hash_pages", hash_pages, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_block_hash", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace baton

PyMODINIT_FUNC PyInit__block_hash() { return PyModuleDef_Init(&baton::definition); }
