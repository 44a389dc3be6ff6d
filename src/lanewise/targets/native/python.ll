; What the builtins use of CPython, all of which is in its stable ABI, and the helpers that they share.

; PyMethodDef: a name, a function, flags (4 is METH_NOARGS, 8 METH_O and 128 METH_FASTCALL), a docstring
%Method = type { ptr, ptr, i32, ptr }

declare void @Py_DecRef(ptr)
declare ptr @Py_BuildValue(ptr, ...)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i64 @PyBytes_Size(ptr)
declare ptr @PyErr_Occurred()
declare i32 @PyErr_BadArgument()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyLong_FromUnsignedLongLong(i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PySequence_GetItem(ptr, i64)
declare ptr @PyTuple_GetItem(ptr, i64)

@no_format = internal constant i8 0

define internal ptr @none() nounwind {
  %none = call ptr (ptr, ...) @Py_BuildValue(ptr @no_format)
  ret ptr %none
}

define internal i1 @has_failed() nounwind {
  %error = call ptr @PyErr_Occurred()
  %failed = icmp ne ptr %error, null
  ret i1 %failed
}

; Where one of the tables in a builtin's `self` starts and ends.
define internal { ptr, ptr } @table(ptr %self, i64 %position) nounwind {
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 %position)
  %start = call ptr @PyBytes_AsString(ptr %bytes)
  %size = call i64 @PyBytes_Size(ptr %bytes)
  %end = getelementptr i8, ptr %start, i64 %size
  %half = insertvalue { ptr, ptr } poison, ptr %start, 0
  %both = insertvalue { ptr, ptr } %half, ptr %end, 1
  ret { ptr, ptr } %both
}

define internal ptr @class_of(ptr %object) nounwind {
  %body = getelementptr i8, ptr %object, i64 $head_bytes
  %place = getelementptr ptr, ptr %body, i64 -1
  %class = load ptr, ptr %place
  ret ptr %class
}

