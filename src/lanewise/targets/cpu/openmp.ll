; Running a published launch on OpenMP's threads. openmp.py says why, and fills in the record.

; GOMP_parallel, omp_get_thread_num, omp_get_max_threads, the one thread that may lead a team (or 0), the largest team
%OpenMp = type { ptr, ptr, ptr, i64, i64 }
@openmp = global %OpenMp zeroinitializer
@shunned_until = internal global i64 0
@watched_until = internal global i64 0

declare i64 @PyThread_get_thread_ident()
declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)
  %fields = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %fields, 0
  %rest = extractvalue { i64, i64 } %fields, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; The team is used as it is, since resizing it starts or ends threads. It may have half the threads that are wanted, as
; it has by default on cores that run two each.
define internal i1 @team_suits(i64 %threads) nounwind {
entry:
  %record = load %OpenMp, ptr @openmp
  %leader = extractvalue %OpenMp %record, 3
  %caller = call i64 @PyThread_get_thread_ident()
  %may_lead = icmp eq i64 %caller, %leader
  br i1 %may_lead, label %count, label %no
count:
  %team_size = extractvalue %OpenMp %record, 2
  %largest = extractvalue %OpenMp %record, 4
  %answer = call i32 %team_size()
  %size = zext i32 %answer to i64
  %doubled = shl i64 %size, 1
  %is_team = icmp ugt i64 %size, 1
  %is_enough = icmp uge i64 %doubled, %threads
  %is_allowed = icmp ule i64 %size, %largest
  %is_useful = and i1 %is_team, %is_enough
  %fits = and i1 %is_useful, %is_allowed
  %now = call i64 @nanoseconds()
  %until = load i64, ptr @shunned_until
  %is_trusted = icmp uge i64 %now, %until
  %suits = and i1 %fits, %is_trusted
  ret i1 %suits
no:
  ret i1 false
}

define internal void @serve_in_team(ptr %longest) nounwind {
entry:
  %record = load %OpenMp, ptr @openmp
  %member_number = extractvalue %OpenMp %record, 1
  %answer = call i32 %member_number()
  %worker = zext i32 %answer to i64
  %threads = load i64, ptr @threads
  %is_caller = icmp eq i64 %worker, 0
  %callers = load i32, ptr @callers_core
  %core = select i1 %is_caller, i32 -1, i32 %callers
  call void @leave_core(i32 %core)
  %is_needed = icmp ult i64 %worker, %threads
  br i1 %is_needed, label %work, label %done
work:
  %start = call i64 @nanoseconds()
  %had_memory = call i1 @work_on_published(i64 %worker)
  br i1 %had_memory, label %report, label %done
report:
  %stop = call i64 @nanoseconds()
  %spent = sub i64 %stop, %start
  atomicrmw max ptr %longest, i64 %spent monotonic
  br label %done
done:
  ret void
}

; Gives false if no member had memory for its shared memory.
;
; OpenMP waits for every member, so on a busy machine each call took 8 ms. One wait of over 1 ms may be chance. After a
; second within 50 ms of use, the team is shunned for 32 times as long as that wait, and for 0.64 s at most.
define internal i1 @work_in_team() nounwind {
entry:
  %longest = alloca i64
  store i64 -1, ptr %longest
  %parallel = load ptr, ptr @openmp
  %start = call i64 @nanoseconds()
  ; This may start the team's threads, which would keep the caller's floating-point modes for all of torch's later work.
  %modes = call i64 @enter_default_modes()
  call void %parallel(ptr @serve_in_team, ptr %longest, i32 0, i32 0)
  call void @restore_modes(i64 %modes)
  %stop = call i64 @nanoseconds()
  %working = load i64, ptr %longest
  %spent = sub i64 %stop, %start
  %waiting = sub i64 %spent, %working
  %has_stalled = icmp sgt i64 %waiting, 1000000
  br i1 %has_stalled, label %stalled, label %done
stalled:
  %watched = load i64, ptr @watched_until
  %is_second = icmp ult i64 %start, %watched
  %at_most = call i64 @llvm.umin.i64(i64 %waiting, i64 20000000)
  %factor = select i1 %is_second, i64 32, i64 0
  %penalty = mul i64 %at_most, %factor
  %shunned = add i64 %stop, %penalty
  %watch = add i64 %shunned, 50000000
  store i64 %shunned, ptr @shunned_until
  store i64 %watch, ptr @watched_until
  br label %done
done:
  %worked = icmp sge i64 %working, 0
  ret i1 %worked
}
