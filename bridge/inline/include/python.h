// The few functions of CPython that runtime.cpp calls. Python.h is often not installed.
#pragma once

using PyObject = _object;

extern "C" {
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};
constexpr int METH_FASTCALL = 0x80;

extern char _Py_NoneStruct, _Py_TrueStruct, _Py_EllipsisObject;
int Py_IsInitialized();
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCMethod_New(PyMethodDef*, PyObject* self, PyObject* module, void* type);
PyObject* PyObject_Vectorcall(PyObject*, PyObject* const*, size_t, PyObject* keywords);
PyObject* PyObject_VectorcallMethod(PyObject* name, PyObject* const*, size_t, PyObject* keywords);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
PyObject* PyObject_GetAttrString(PyObject*, const char* name);
PyObject* PyObject_Str(PyObject*);
PyObject* PyObject_Type(PyObject*);
int PyObject_IsInstance(PyObject*, PyObject* type);
int PyObject_IsTrue(PyObject*);
PyObject* PyErr_Occurred();
void PyErr_Clear();
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_NormalizeException(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_SetObject(PyObject* type, PyObject* value);
int PyException_SetTraceback(PyObject*, PyObject* traceback);
PyObject* PyBool_FromLong(long);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyLong_FromUnsignedLongLong(unsigned long long);
long long PyLong_AsLongLong(PyObject*);
unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyNumber_Index(PyObject*);
PyObject* PyFloat_FromDouble(double);
double PyFloat_AsDouble(PyObject*);
PyObject* PyUnicode_DecodeUTF8(const char*, ssize_t, const char* errors);
PyObject* PyUnicode_InternFromString(const char*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
PyObject* PyTuple_New(ssize_t);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
PyObject* PyList_New(ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
int PyList_Append(PyObject*, PyObject*);
ssize_t PySequence_Size(PyObject*);
PyObject* PySequence_GetItem(PyObject*, ssize_t);
PyObject* PyDict_New();
int PyDict_SetItem(PyObject*, PyObject* key, PyObject* value);
PyObject* PySlice_New(PyObject*, PyObject*, PyObject*);
PyObject* PyWeakref_NewRef(PyObject*, PyObject* callback);
}
