; The switches of cpu/float_modes.py, for Python.

@enter_modes_name = internal constant [12 x i8] c"enter_modes\00"
@enter_modes_method = global %Method { ptr @enter_modes_name, ptr @enter_modes, i32 4, ptr null }
@leave_modes_name = internal constant [12 x i8] c"leave_modes\00"
@leave_modes_method = global %Method { ptr @leave_modes_name, ptr @leave_modes, i32 8, ptr null }

define internal ptr @enter_modes(ptr %self, ptr %nothing) nounwind {
  %earlier = call i64 @enter_default_modes()
  %number = call ptr @PyLong_FromUnsignedLongLong(i64 %earlier)
  ret ptr %number
}

define internal ptr @leave_modes(ptr %self, ptr %number) nounwind {
  %earlier = call i64 @PyLong_AsUnsignedLongLongMask(ptr %number)
  call void @restore_modes(i64 %earlier)
  %none = call ptr @none()
  ret ptr %none
}

