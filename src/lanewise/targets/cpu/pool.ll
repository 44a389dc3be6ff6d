; The thread pool. It is native code because a hand-off between Python threads costs 24 us and needs the GIL.
;
; A caller that wants help takes the pool, publishes its launch and wakes workers. Each member starts on its own share
; of the tasks, whose data a repeated call finds in that core's cache, and then helps with the others'. The caller waits
; only for workers that have joined, so one that is slow to wake delays nobody. While the pool is taken, other callers
; run their launches alone.

; kernel, shared bytes, tasks, threads, the first of the launch's own shared bytes
%Launch = type { ptr, i64, i64, i64, i64 }
; A lock to sleep on, and a state: 0 idle, 1 signalled, 2 asleep. On the next line, the first unclaimed task of the
; worker's share. Worker 0 is the caller.
%Worker = type { ptr, i64, [6 x i64], i64, [7 x i64] }

@workers = global [$most_threads x %Worker] zeroinitializer, align 128
; threads that may be used, whether the pool is taken, members of the launch (0: it is closed)
@pool = global [3 x i64] zeroinitializer, align 128
@launch = internal global ptr null, align 128
@arguments = internal global ptr null
@threads = internal global i64 0
@callers_core = internal global i32 -1

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @llvm.umin.i64(i64, i64)
$pause_declaration

define internal void @wake(i64 %worker) nounwind noinline {
  %lock = getelementptr %Worker, ptr @workers, i64 %worker
  %state = getelementptr i64, ptr %lock, i64 1
  %old = atomicrmw xchg ptr %state, i64 1 acq_rel
  %sleeps = icmp eq i64 %old, 2
  br i1 %sleeps, label %release, label %done
release:
  %handle = load ptr, ptr %lock
  call void @PyThread_release_lock(ptr %handle)
  br label %done
done:
  ret void
}

define internal void @wait(i64 %worker) nounwind noinline {
entry:
  %lock = getelementptr %Worker, ptr @workers, i64 %worker
  %state = getelementptr i64, ptr %lock, i64 1
  br label %spin
spin:
  %left = phi i64 [$spins, %entry], [%fewer, %spin]
  $pause
  %fewer = sub i64 %left, 1
  %now = load atomic i64, ptr %state monotonic, align 8
  %idle = icmp eq i64 %now, 0
  %patient = icmp ne i64 %fewer, 0
  %again = and i1 %idle, %patient
  br i1 %again, label %spin, label %settle
settle:
  %swap = cmpxchg ptr %state, i64 0, i64 2 acq_rel acquire
  %sleeps = extractvalue { i64, i1 } %swap, 1
  br i1 %sleeps, label %sleep, label %done
sleep:
  %handle = load ptr, ptr %lock
  call i32 @PyThread_acquire_lock(ptr %handle, i32 1)
  br label %done
done:
  atomicrmw xchg ptr %state, i64 0 acq_rel
  ret void
}

define internal i64 @first_of_share(i64 %tasks, i64 %worker, i64 %threads) nounwind {
  %product = mul i64 %tasks, %worker
  %first = udiv i64 %product, %threads
  ret i64 %first
}

; Claims a third of what is left of a share: long ranges keep threads on pages of their own, short ones even out the
; end. Gives false if there was no memory for the thread's shared memory.
define internal i1 @work(ptr %launch, ptr %arguments, ptr %workers, i64 %own, i64 %threads) nounwind noinline {
entry:
  %modes = call i64 @enter_default_modes()
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %bytes = extractvalue %Launch %fields, 1
  %tasks = extractvalue %Launch %fields, 2
  %parts = call i64 @llvm.umin.i64(i64 %threads, i64 3)
  %padded = add i64 %bytes, 72
  %buffer = call ptr @malloc(i64 %padded)
  %address = ptrtoint ptr %buffer to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %shared = getelementptr i8, ptr %buffer, i64 %gap
  %has_memory = icmp ne i64 %address, 0
  br i1 %has_memory, label %clear, label %done
clear:
  ; A thread's tasks share its shared memory, and by this word the first can tell that it is the first.
  %start = extractvalue %Launch %fields, 4
  %word = getelementptr i8, ptr %shared, i64 %start
  store i64 0, ptr %word
  br label %share
share:
  %worker = phi i64 [%own, %clear], [%following, %move_on]
  %unclaimed = getelementptr %Worker, ptr %workers, i64 %worker, i32 3
  %neighbour = add i64 %worker, 1
  %stop = call i64 @first_of_share(i64 %tasks, i64 %neighbour, i64 %threads)
  br label %look
look:
  %first = load atomic i64, ptr %unclaimed monotonic, align 8
  %left = sub i64 %stop, %first
  %any = icmp ne i64 %left, 0
  br i1 %any, label %claim, label %move_on
claim:
  %others = sub i64 %left, 1
  %part = udiv i64 %others, %parts
  %last = add i64 %first, %part
  %end = add i64 %last, 1
  %swap = cmpxchg ptr %unclaimed, i64 %first, i64 %end monotonic monotonic
  %claimed = extractvalue { i64, i1 } %swap, 1
  br i1 %claimed, label %run, label %look
run:
  %first_task = trunc i64 %first to i32
  %end_task = trunc i64 %end to i32
  call void %kernel(ptr %arguments, ptr %shared, i32 %first_task, i32 %end_task)
  br label %look
move_on:
  %following = urem i64 %neighbour, %threads
  %is_round = icmp eq i64 %following, %own
  br i1 %is_round, label %done, label %share
done:
  call void @free(ptr %buffer)
  call void @restore_modes(i64 %modes)
  ret i1 %has_memory
}

define internal i1 @work_on_published(i64 %worker) nounwind {
  %launch = load ptr, ptr @launch
  %arguments = load ptr, ptr @arguments
  %threads = load i64, ptr @threads
  ; A worker that was woken for an earlier launch may have a number beyond this one's shares.
  %share = urem i64 %worker, %threads
  %worked = call i1 @work(ptr %launch, ptr %arguments, ptr @workers, i64 %share, i64 %threads)
  ret i1 %worked
}

; Each member wakes up to 16 more. On a Xeon a wake-up costs the waker 2.5 us and takes 60 us, so a wide tree is
; quickest.
define internal i1 @take_part(i64 %worker) nounwind noinline {
entry:
  %threads = load i64, ptr @threads
  %eldest = mul i64 %worker, 16
  %youngest = add i64 %eldest, 17
  %stop = call i64 @llvm.umin.i64(i64 %youngest, i64 %threads)
  br label %look
look:
  %earlier = phi i64 [%eldest, %entry], [%child, %wake]
  %child = add i64 %earlier, 1
  %exists = icmp ult i64 %child, %stop
  br i1 %exists, label %wake, label %work
wake:
  call void @wake(i64 %child)
  br label %look
work:
  %worked = call i1 @work_on_published(i64 %worker)
  ret i1 %worked
}

define void @serve(i64 %worker) nounwind {
entry:
  %members = getelementptr i64, ptr @pool, i64 2
  br label %wait
wait:
  call void @wait(i64 %worker)
  %core = load atomic i32, ptr @callers_core monotonic, align 4
  call void @leave_core(i32 %core)
  br label %look
look:
  %present = load atomic i64, ptr %members monotonic, align 8
  %open = icmp ne i64 %present, 0
  br i1 %open, label %join, label %wait
join:
  %more = add i64 %present, 1
  %swap = cmpxchg ptr %members, i64 %present, i64 %more acq_rel monotonic
  %joined = extractvalue { i64, i1 } %swap, 1
  br i1 %joined, label %work, label %look
work:
  call i1 @take_part(i64 %worker)
  %before = atomicrmw sub ptr %members, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %report, label %wait
report:
  call void @wake(i64 0)
  br label %wait
}

define internal void @publish(ptr %launch, ptr %arguments, i64 %threads) nounwind {
entry:
  %core = call i32 @current_core()
  store atomic i32 %core, ptr @callers_core monotonic, align 4
  store ptr %launch, ptr @launch
  store ptr %arguments, ptr @arguments
  store i64 %threads, ptr @threads
  %field = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %tasks = load i64, ptr %field
  br label %share
share:
  %worker = phi i64 [0, %entry], [%following, %share]
  %first = call i64 @first_of_share(i64 %tasks, i64 %worker, i64 %threads)
  %unclaimed = getelementptr %Worker, ptr @workers, i64 %worker, i32 3
  store i64 %first, ptr %unclaimed
  %following = add i64 %worker, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %share, label %done
done:
  ret void
}

; Gives 1 if memory ran out, else 0.
define i32 @run(ptr %launch, ptr %arguments) nounwind {
entry:
  %own = alloca %Worker
  %taken = getelementptr i64, ptr @pool, i64 1
  %members = getelementptr i64, ptr @pool, i64 2
  %field = getelementptr %Launch, ptr %launch, i64 0, i32 3
  %wanted = load i64, ptr %field
  %usable = load atomic i64, ptr @pool acquire, align 8
  %threads = call i64 @llvm.umin.i64(i64 %wanted, i64 %usable)
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %take, label %alone
take:
  %was_taken = atomicrmw xchg ptr %taken, i64 1 acquire
  %mine = icmp eq i64 %was_taken, 0
  br i1 %mine, label %together, label %alone
alone:
  store %Worker zeroinitializer, ptr %own
  %worked_alone = call i1 @work(ptr %launch, ptr %arguments, ptr %own, i64 0, i64 1)
  br label %done
together:
  call void @publish(ptr %launch, ptr %arguments, i64 %threads)
  %has_team = call i1 @team_suits(i64 %threads)
  br i1 %has_team, label %in_team, label %in_pool
in_team:
  %worked_in_team = call i1 @work_in_team()
  br label %give_back
in_pool:
  store atomic i64 1, ptr %members release, align 8
  %worked_in_pool = call i1 @take_part(i64 0)
  %before = atomicrmw sub ptr %members, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %give_back, label %wait
wait:
  call void @wait(i64 0)
  br label %give_back
give_back:
  %worked_together = phi i1 [%worked_in_team, %in_team], [%worked_in_pool, %in_pool], [%worked_in_pool, %wait]
  store atomic i64 0, ptr %taken release, align 8
  br label %done
done:
  %worked = phi i1 [%worked_alone, %alone], [%worked_together, %give_back]
  %failed = select i1 %worked, i32 0, i32 1
  ret i32 %failed
}
