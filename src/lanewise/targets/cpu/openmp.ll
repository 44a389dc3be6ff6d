; Running a published launch on OpenMP's threads. openmp.py says why, and fills in the record.

; GOMP_parallel, omp_get_thread_num, omp_get_max_threads, the one thread that may lead a team (or 0), the largest team
%OpenMp = type { ptr, ptr, ptr, i64, i64 }
@openmp = global %OpenMp zeroinitializer

declare i64 @PyThread_get_thread_ident()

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
  %suits = and i1 %is_useful, %is_allowed
  ret i1 %suits
no:
  ret i1 false
}

define internal void @serve_in_team(ptr %worked) nounwind {
entry:
  %record = load %OpenMp, ptr @openmp
  %member_number = extractvalue %OpenMp %record, 1
  %answer = call i32 %member_number()
  %seat = zext i32 %answer to i64
  %threads = load i64, ptr @threads
  %is_needed = icmp ult i64 %seat, %threads
  br i1 %is_needed, label %work, label %done
work:
  %had_memory = call i1 @work_on_published(i64 %seat)
  br i1 %had_memory, label %report, label %done
report:
  store atomic i8 1, ptr %worked monotonic, align 1
  br label %done
done:
  ret void
}

; Gives false if no member had memory for its local buffer.
define internal i1 @work_in_team() nounwind {
  %worked = alloca i8
  store i8 0, ptr %worked
  %parallel = load ptr, ptr @openmp
  call void %parallel(ptr @serve_in_team, ptr %worked, i32 0, i32 0)
  %flag = load i8, ptr %worked
  %answer = trunc i8 %flag to i1
  ret i1 %answer
}
