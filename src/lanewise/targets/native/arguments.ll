; Filling in the arguments that come with a call. targets/arguments.py has laid out the others.

; a byte of the packed arguments, what goes there (a `Source`), and its slot or position
%Field = type { i64, i64, i64 }

@fill_name = internal constant [5 x i8] c"fill\00"
@fill_method = global %Method { ptr @fill_name, ptr @fill, i32 128, ptr null }

; Converts a number as C would. The caller checks `has_failed`.
define internal void @put(ptr %place, i64 %source, ptr %number) nounwind {
entry:
  %is_real = icmp uge i64 %source, 4
  br i1 %is_real, label %real, label %whole
whole:
  %word = call i64 @PyLong_AsUnsignedLongLongMask(ptr %number)
  %is_int = icmp eq i64 %source, 3
  br i1 %is_int, label %int, label %long
long:
  %offset = load i64, ptr %place  ; of an address, and 0 for all else
  %sum = add i64 %word, %offset
  store i64 %sum, ptr %place
  ret void
int:
  %wrapped = trunc i64 %word to i32
  store i32 %wrapped, ptr %place
  ret void
real:
  %modes = call i64 @enter_default_modes()
  call void @put_real(ptr %place, i64 %source, ptr %number)
  call void @restore_modes(i64 %modes)
  ret void
}

define internal void @put_real(ptr %place, i64 %source, ptr %number) nounwind noinline {
entry:
  %exact = call double @PyFloat_AsDouble(ptr %number)
  %is_float = icmp eq i64 %source, 5
  br i1 %is_float, label %float, label %double
double:
  store double %exact, ptr %place
  ret void
float:
  %rounded = fptrunc double %exact to float
  store float %rounded, ptr %place
  ret void
}

define internal void @put_item(ptr %place, i64 %source, ptr %sequence, i64 %index) nounwind {
entry:
  %item = call ptr @PySequence_GetItem(ptr %sequence, i64 %index)
  %is_missing = icmp eq ptr %item, null
  br i1 %is_missing, label %done, label %found
found:
  call void @put(ptr %place, i64 %source, ptr %item)
  call void @Py_DecRef(ptr %item)
  br label %done
done:
  ret void
}

define internal void @fill_field(ptr %packed, %Field %field, ptr %given) nounwind {
entry:
  %byte = extractvalue %Field %field, 0
  %source = extractvalue %Field %field, 1
  %index = extractvalue %Field %field, 2
  %place = getelementptr i8, ptr %packed, i64 %byte
  %all = load [3 x ptr], ptr %given
  %addresses = extractvalue [3 x ptr] %all, 0
  %numbers = extractvalue [3 x ptr] %all, 1
  %stream = extractvalue [3 x ptr] %all, 2
  %is_stream = icmp eq i64 %source, 1
  br i1 %is_stream, label %handle, label %item
handle:
  call void @put(ptr %place, i64 %source, ptr %stream)
  ret void
item:
  %is_address = icmp eq i64 %source, 0
  %sequence = select i1 %is_address, ptr %addresses, ptr %numbers
  call void @put_item(ptr %place, i64 %source, ptr %sequence, i64 %index)
  ret void
}

; fill(addresses, numbers, stream) gives the packed bytes. `self` is (template, fields, ...).
define internal ptr @fill(ptr %self, ptr %given, i64 %count) nounwind {
entry:
  %is_right = icmp eq i64 %count, 3
  br i1 %is_right, label %copy, label %refuse
refuse:
  call i32 @PyErr_BadArgument()
  ret ptr null
copy:
  %template = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %fixed = call ptr @PyBytes_AsString(ptr %template)
  %size = call i64 @PyBytes_Size(ptr %template)
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %fixed, i64 %size)
  %is_missing = icmp eq ptr %bytes, null
  br i1 %is_missing, label %fail, label %start
start:
  %packed = call ptr @PyBytes_AsString(ptr %bytes)
  %fields = call { ptr, ptr } @table(ptr %self, i64 1)
  %first = extractvalue { ptr, ptr } %fields, 0
  %end = extractvalue { ptr, ptr } %fields, 1
  br label %look
look:
  %at = phi ptr [%first, %start], [%next, %write]
  %is_over = icmp eq ptr %at, %end
  br i1 %is_over, label %done, label %write
write:
  %field = load %Field, ptr %at
  call void @fill_field(ptr %packed, %Field %field, ptr %given)
  %next = getelementptr %Field, ptr %at, i64 1
  %failed = call i1 @has_failed()
  br i1 %failed, label %fail, label %look
fail:
  call void @Py_DecRef(ptr %bytes)
  ret ptr null
done:
  ret ptr %bytes
}

