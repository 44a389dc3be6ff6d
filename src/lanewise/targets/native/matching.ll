; Telling whether a call's arrays are as an earlier call's were.

; What follows an object's head in NumPy's C ABI: data, rank, shape, strides, base, dtype, flags
%Ndarray = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }
; An address modulo the alignment. For a NumPy array also its class, dtype, writable flag, rank, shape and strides.
%Expected = type { i64, ptr, ptr, i64, i64, [$max_rank x i64], [$max_rank x i64] }

@addresses_name = internal constant [10 x i8] c"addresses\00"
@addresses_method = global %Method { ptr @addresses_name, ptr @addresses, i32 128, ptr null }

declare i32 @memcmp(ptr, ptr, i64)

; The address of a NumPy array that is as expected, else 0.
define internal i64 @ndarray_address(ptr %object, ptr %expected) nounwind {
entry:
  %wanted = load { i64, ptr, ptr, i64, i64 }, ptr %expected
  %wanted_class = extractvalue { i64, ptr, ptr, i64, i64 } %wanted, 1
  %wanted_dtype = extractvalue { i64, ptr, ptr, i64, i64 } %wanted, 2
  %wanted_writable = extractvalue { i64, ptr, ptr, i64, i64 } %wanted, 3
  %wanted_rank = extractvalue { i64, ptr, ptr, i64, i64 } %wanted, 4
  %wanted_shape = getelementptr %Expected, ptr %expected, i64 0, i32 5
  %wanted_strides = getelementptr %Expected, ptr %expected, i64 0, i32 6
  %body = getelementptr i8, ptr %object, i64 $head_bytes
  %class = call ptr @class_of(ptr %object)
  %is_ndarray = icmp eq ptr %class, %wanted_class
  br i1 %is_ndarray, label %scalars, label %unlike
scalars:
  %array = load %Ndarray, ptr %body
  %short_rank = extractvalue %Ndarray %array, 1
  %rank = zext i32 %short_rank to i64
  %flags = extractvalue %Ndarray %array, 6
  %flag = and i32 %flags, 1024  ; NPY_ARRAY_WRITEABLE
  %writable = zext i32 %flag to i64
  %has_rank = icmp eq i64 %rank, %wanted_rank
  %has_flag = icmp eq i64 %writable, %wanted_writable
  %has_scalars = and i1 %has_rank, %has_flag
  br i1 %has_scalars, label %rest, label %unlike
rest:
  %shape = extractvalue %Ndarray %array, 2
  %strides = extractvalue %Ndarray %array, 3
  %dtype = extractvalue %Ndarray %array, 5
  %bytes = mul i64 %rank, 8
  %shape_order = call i32 @memcmp(ptr %shape, ptr %wanted_shape, i64 %bytes)
  %strides_order = call i32 @memcmp(ptr %strides, ptr %wanted_strides, i64 %bytes)
  %difference = or i32 %shape_order, %strides_order
  %equality = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted_dtype, i32 2)
  %has_dtype = icmp eq i32 %equality, 1
  %has_layout = icmp eq i32 %difference, 0
  %is_alike = and i1 %has_layout, %has_dtype
  br i1 %is_alike, label %alike, label %unlike
alike:
  %data = extractvalue %Ndarray %array, 0
  %address = ptrtoint ptr %data to i64
  ret i64 %address
unlike:
  ret i64 0
}

define internal i64 @asked_address(ptr %object, ptr %address_of) nounwind {
entry:
  %answer = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %address_of, ptr %object, ptr null)
  %has_raised = icmp eq ptr %answer, null
  br i1 %has_raised, label %none, label %found
found:
  %address = call i64 @PyLong_AsUnsignedLongLongMask(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  ret i64 %address
none:
  ret i64 0
}

; addresses(*arrays) gives a list, or None if an array is not as expected or has no memory.
; `self` is (what is expected of each, the function that gives the address of one that is not NumPy's, another that
; has the last word on low addresses, ...).
define internal ptr @addresses(ptr %self, ptr %arrays, i64 %count) nounwind {
entry:
  %table = call { ptr, ptr } @table(ptr %self, i64 0)
  %first = extractvalue { ptr, ptr } %table, 0
  %end = extractvalue { ptr, ptr } %table, 1
  %address_of = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %low_address_of = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %list = call ptr @PyList_New(i64 %count)
  %is_made = icmp ne ptr %list, null
  %stop = getelementptr %Expected, ptr %first, i64 %count
  %has_count = icmp eq ptr %stop, %end
  %may_start = and i1 %is_made, %has_count
  br i1 %may_start, label %look, label %unlike
look:
  %slot = phi i64 [0, %entry], [%next, %keep]
  %is_over = icmp eq i64 %slot, %count
  br i1 %is_over, label %done, label %choose
choose:
  %place = getelementptr ptr, ptr %arrays, i64 %slot
  %array = load ptr, ptr %place
  %expected = getelementptr %Expected, ptr %first, i64 %slot
  %wanted = load { i64, ptr }, ptr %expected
  %class = extractvalue { i64, ptr } %wanted, 1
  %is_numpy = icmp ne ptr %class, null
  br i1 %is_numpy, label %read, label %ask
read:
  %read_address = call i64 @ndarray_address(ptr %array, ptr %expected)
  br label %check
ask:
  %asked_address = call i64 @asked_address(ptr %array, ptr %address_of)
  %before = sub i64 %asked_address, 1  ; 0 may mean that the function has raised
  %is_low = icmp ult i64 %before, $low_addresses
  br i1 %is_low, label %confirm, label %check
confirm:
  %confirmed_address = call i64 @asked_address(ptr %array, ptr %low_address_of)
  br label %check
check:
  %address = phi i64 [%read_address, %read], [%asked_address, %ask], [%confirmed_address, %confirm]
  %misalignment = and i64 %address, $address_mask
  %wanted_misalignment = extractvalue { i64, ptr } %wanted, 0
  %is_aligned = icmp eq i64 %misalignment, %wanted_misalignment
  %has_memory = icmp ne i64 %address, 0
  %is_alike = and i1 %is_aligned, %has_memory
  br i1 %is_alike, label %keep, label %unlike
keep:
  %number = call ptr @PyLong_FromUnsignedLongLong(i64 %address)
  call i32 @PyList_SetItem(ptr %list, i64 %slot, ptr %number)
  %next = add i64 %slot, 1
  %is_kept = icmp ne ptr %number, null
  br i1 %is_kept, label %look, label %unlike
done:
  ret ptr %list
unlike:
  call void @Py_DecRef(ptr %list)
  %failed = call i1 @has_failed()
  br i1 %failed, label %fail, label %decline
decline:
  %none = call ptr @none()
  ret ptr %none
fail:
  ret ptr null
}
