; Laying out a launch's arguments, and filling in those that come with a call. targets/arguments.py drives it.

; a name, its first byte, its least and most entries, the `Source` of its type
%Parameter = type { ptr, i64, i64, i64, i64 }
; a byte of the packed arguments, what goes there (a `Source`), and its slot or position
%Field = type { i64, i64, i64 }

@lay_out_name = internal constant [8 x i8] c"lay_out\00"
@lay_out_method = global %Method { ptr @lay_out_name, ptr @lay_out, i32 128, ptr null }
@note_format = internal constant [6 x i8] c"(LLO)\00"
@absence_format = internal constant [32 x i8] c"kernel %S lacks its argument %U\00"
@count_format = internal constant [62 x i8] c"kernel %S has %lld %U entries, where %lld to %lld are allowed\00"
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

; A new copy of the bytes that come first in `self`, for a call that has the right number of arguments. Else null.
define internal ptr @copy_of_template(ptr %self, i64 %count, i64 %wanted) nounwind {
entry:
  %is_right = icmp eq i64 %count, %wanted
  br i1 %is_right, label %copy, label %refuse
copy:
  %template = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %fixed = call ptr @PyBytes_AsString(ptr %template)
  %size = call i64 @PyBytes_Size(ptr %template)
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %fixed, i64 %size)
  ret ptr %bytes
refuse:
  call i32 @PyErr_BadArgument()
  ret ptr null
}

; Writes a constant, or an Address's offset. An Address or Number is added to `notes` as (byte, source, entry).
define internal void @lay_out_entry(ptr %self, ptr %packed, i64 %byte, i64 %source, ptr %item, ptr %notes) nounwind {
entry:
  %place = getelementptr i8, ptr %packed, i64 %byte
  %class = call ptr @class_of(ptr %item)
  %address_class = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %number_class = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  %is_address = icmp eq ptr %class, %address_class
  %is_number = icmp eq ptr %class, %number_class
  %is_given_later = or i1 %is_address, %is_number
  br i1 %is_given_later, label %note, label %constant
constant:
  call void @put(ptr %place, i64 %source, ptr %item)
  ret void
note:
  %noted = call ptr (ptr, ...) @Py_BuildValue(ptr @note_format, i64 %byte, i64 %source, ptr %item)
  call i32 @PyList_Append(ptr %notes, ptr %noted)
  call void @Py_DecRef(ptr %noted)
  br i1 %is_address, label %offset, label %done
offset:
  call void @put_item(ptr %place, i64 %source, ptr %item, i64 1)
  br label %done
done:
  ret void
}

; Gives false if it has raised.
define internal i1 @lay_out_parameter(ptr %self, ptr %packed, %Parameter %parameter, ptr %given) nounwind {
entry:
  %name = extractvalue %Parameter %parameter, 0
  %start = extractvalue %Parameter %parameter, 1
  %least = extractvalue %Parameter %parameter, 2
  %most = extractvalue %Parameter %parameter, 3
  %source = extractvalue %Parameter %parameter, 4
  %is_narrow = trunc i64 %source to i1  ; INT and FLOAT are odd
  %size = select i1 %is_narrow, i64 4, i64 8
  %both = load [2 x ptr], ptr %given
  %arguments = extractvalue [2 x ptr] %both, 0
  %notes = extractvalue [2 x ptr] %both, 1
  %entries = call ptr @PyDict_GetItemWithError(ptr %arguments, ptr %name)
  %is_absent = icmp eq ptr %entries, null
  br i1 %is_absent, label %refuse, label %measure
measure:
  %count = call i64 @PySequence_Size(ptr %entries)
  %is_enough = icmp sge i64 %count, %least
  %has_room = icmp sle i64 %count, %most
  %fits = and i1 %is_enough, %has_room
  br i1 %fits, label %look, label %miscounted
refuse:
  %absence = call ptr @PyTuple_GetItem(ptr %self, i64 4)
  %lacking = call ptr @PyTuple_GetItem(ptr %self, i64 5)
  call ptr (ptr, ptr, ...) @PyErr_Format(ptr %absence, ptr @absence_format, ptr %lacking, ptr %name)
  br label %done
miscounted:
  %kind = call ptr @PyTuple_GetItem(ptr %self, i64 4)
  %kernel = call ptr @PyTuple_GetItem(ptr %self, i64 5)
  call ptr (ptr, ptr, ...) @PyErr_Format(
    ptr %kind, ptr @count_format, ptr %kernel, i64 %count, ptr %name, i64 %least, i64 %most
  )
  br label %done
look:
  %index = phi i64 [0, %measure], [%next, %write]
  %is_left = icmp slt i64 %index, %count
  br i1 %is_left, label %fetch, label %done
fetch:
  %item = call ptr @PySequence_GetItem(ptr %entries, i64 %index)
  %is_missing = icmp eq ptr %item, null
  br i1 %is_missing, label %done, label %write
write:
  %within = mul i64 %index, %size
  %byte = add i64 %start, %within
  call void @lay_out_entry(ptr %self, ptr %packed, i64 %byte, i64 %source, ptr %item, ptr %notes)
  call void @Py_DecRef(ptr %item)
  %next = add i64 %index, 1
  %has_raised = call i1 @has_failed()
  br i1 %has_raised, label %done, label %look
done:
  %failed = call i1 @has_failed()
  %worked = xor i1 %failed, true
  ret i1 %worked
}

; lay_out(a dict of arguments, a list for notes) gives the packed bytes.
; `self` is (zeros, parameters, Address, Number, the class of errors, the kernel's name, ...).
define internal ptr @lay_out(ptr %self, ptr %given, i64 %count) nounwind {
entry:
  %bytes = call ptr @copy_of_template(ptr %self, i64 %count, i64 2)
  %is_missing = icmp eq ptr %bytes, null
  br i1 %is_missing, label %fail, label %start
start:
  %packed = call ptr @PyBytes_AsString(ptr %bytes)
  %parameters = call { ptr, ptr } @table(ptr %self, i64 1)
  %first = extractvalue { ptr, ptr } %parameters, 0
  %end = extractvalue { ptr, ptr } %parameters, 1
  br label %look
look:
  %at = phi ptr [%first, %start], [%next, %write]
  %is_over = icmp eq ptr %at, %end
  br i1 %is_over, label %done, label %write
write:
  %parameter = load %Parameter, ptr %at
  %next = getelementptr %Parameter, ptr %at, i64 1
  %worked = call i1 @lay_out_parameter(ptr %self, ptr %packed, %Parameter %parameter, ptr %given)
  br i1 %worked, label %look, label %fail
fail:
  call void @Py_DecRef(ptr %bytes)
  ret ptr null
done:
  ret ptr %bytes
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
  %bytes = call ptr @copy_of_template(ptr %self, i64 %count, i64 3)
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

