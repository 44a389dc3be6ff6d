; Linux may wake a worker on the caller's own core and leave it there: in a virtual machine with two cores, calls then
; ran at one core's speed for 100 ms and more. Such a worker moves itself away, and stays free to run anywhere.

declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)

define internal i32 @current_core() nounwind {
  %core = call i32 @sched_getcpu()
  ret i32 %core
}

define internal void @leave_core(i32 %core) nounwind {
entry:
  %mask = alloca [32 x i32], align 8
  %here = call i32 @sched_getcpu()
  %shared = icmp eq i32 %here, %core
  %in_mask = icmp ult i32 %core, 1024
  %crowded = and i1 %shared, %in_mask
  br i1 %crowded, label %read, label %done
read:
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %known = icmp eq i32 %status, 0
  br i1 %known, label %move, label %done
move:
  %index = lshr i32 %core, 5
  %place = getelementptr i32, ptr %mask, i32 %index
  %allowed = load i32, ptr %place
  %shift = and i32 %core, 31
  %bit = shl i32 1, %shift
  %others = xor i32 %bit, -1
  %elsewhere = and i32 %allowed, %others
  store i32 %elsewhere, ptr %place
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  store i32 %allowed, ptr %place
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  br label %done
done:
  ret void
}
