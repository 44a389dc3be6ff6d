; Making a schedule's launches.

; the function that launches, the bytes at which its record and the arguments start, CUDA's kernel (or null), a counter
%Step = type { ptr, i64, i64, ptr, ptr }

@run_name = internal constant [4 x i8] c"run\00"
@run_method = global %Method { ptr @run_name, ptr @run, i32 128, ptr null }
@recover_format = internal constant [3 x i8] c"nO\00"

; Calls the pool's `run` or `cuLaunchKernelEx`, while other threads run Python. Gives its status.
define internal i32 @launch(ptr %packed, %Step %step) nounwind {
entry:
  %list = alloca [2 x ptr]
  %function = extractvalue %Step %step, 0
  %record_byte = extractvalue %Step %step, 1
  %arguments_byte = extractvalue %Step %step, 2
  %kernel = extractvalue %Step %step, 3
  %counter = extractvalue %Step %step, 4
  %record = getelementptr i8, ptr %packed, i64 %record_byte
  %arguments = getelementptr i8, ptr %packed, i64 %arguments_byte
  %before = load i64, ptr %counter
  %after = add i64 %before, 1
  store i64 %after, ptr %counter
  %thread = call ptr @PyEval_SaveThread()
  %is_host = icmp eq ptr %kernel, null
  br i1 %is_host, label %host, label %cuda
host:
  %host_status = call i32 %function(ptr %record, ptr %arguments)
  br label %done
cuda:
  %releases_early = getelementptr i8, ptr %arguments, i64 -8  ; the kernel's second parameter ends the record
  %second = getelementptr ptr, ptr %list, i64 1
  store ptr %arguments, ptr %list
  store ptr %releases_early, ptr %second
  %cuda_status = call i32 %function(ptr %record, ptr %kernel, ptr %list, ptr null)
  br label %done
done:
  %status = phi i32 [%host_status, %host], [%cuda_status, %cuda]
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status
}

; run(addresses, numbers, stream). `self` is (template, fields, steps, recover, ...).
; A step that fails goes to `recover(its number, the packed bytes)`, which may raise.
define internal ptr @run(ptr %self, ptr %given, i64 %count) nounwind {
entry:
  %bytes = call ptr @fill(ptr %self, ptr %given, i64 %count)
  %is_missing = icmp eq ptr %bytes, null
  br i1 %is_missing, label %fail, label %start
start:
  %packed = call ptr @PyBytes_AsString(ptr %bytes)
  %steps = call { ptr, ptr } @table(ptr %self, i64 2)
  %first = extractvalue { ptr, ptr } %steps, 0
  %end = extractvalue { ptr, ptr } %steps, 1
  br label %look
look:
  %number = phi i64 [0, %start], [%following, %try], [%following, %recover]
  %at = getelementptr %Step, ptr %first, i64 %number
  %following = add i64 %number, 1
  %is_over = icmp eq ptr %at, %end
  br i1 %is_over, label %done, label %try
try:
  %step = load %Step, ptr %at
  %status = call i32 @launch(ptr %packed, %Step %step)
  %is_launched = icmp eq i32 %status, 0
  br i1 %is_launched, label %look, label %recover
recover:
  %handler = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  %answer = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %handler, ptr @recover_format, i64 %number, ptr %bytes)
  %has_raised = icmp eq ptr %answer, null
  call void @Py_DecRef(ptr %answer)
  br i1 %has_raised, label %fail, label %look
fail:
  call void @Py_DecRef(ptr %bytes)
  ret ptr null
done:
  call void @Py_DecRef(ptr %bytes)
  %none = call ptr @none()
  ret ptr %none
}

