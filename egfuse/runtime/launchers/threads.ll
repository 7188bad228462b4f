; Deals the blocks of a kernel out to threads, with no Python between one piece and the next.
;
; Each thread starts on a stretch of its own, and then helps with the others'. So two seldom fault on one fresh huge
; page, which both would clear, and a thread that starts late holds up nothing.

; The kernel, its slots, its blocks, the stretches, the pieces of each, the threads that have come, for each stretch
; a cache line that counts the pieces taken, and the stretches that were begun by another's thread.
%Job = type { ptr, ptr, i64, i64, i64, i64, ptr, i64 }
%Line = type [16 x i64]
; Its job, whether a caller has it, the helpers still wanted, those that have finished, a mutex, a condition.
%Pool = type { ptr, i64, i64, i64, %Line, %Line }

declare ptr @calloc(i64, i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_yield()

define internal void @work(ptr %job) nounwind {
entry:
  %fields = load { ptr, ptr, i64, i64, i64 }, ptr %job
  %kernel = extractvalue { ptr, ptr, i64, i64, i64 } %fields, 0
  %slots = extractvalue { ptr, ptr, i64, i64, i64 } %fields, 1
  %blocks = extractvalue { ptr, ptr, i64, i64, i64 } %fields, 2
  %stretches = extractvalue { ptr, ptr, i64, i64, i64 } %fields, 3
  %pieces = extractvalue { ptr, ptr, i64, i64, i64 } %fields, 4
  %all = mul i64 %stretches, %pieces
  %lines.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %lines = load ptr, ptr %lines.at
  %come = getelementptr %Job, ptr %job, i64 0, i32 5
  %own = atomicrmw add ptr %come, i64 1 monotonic
  %last = add i64 %own, %stretches
  %is.wanted = icmp ult i64 %own, %stretches
  br i1 %is.wanted, label %take, label %done
take:
  %turn = phi i64 [%own, %entry], [%turn, %run], [%next.turn, %move.on]
  %stretch = urem i64 %turn, %stretches
  %taken = getelementptr %Line, ptr %lines, i64 %stretch
  %piece = atomicrmw add ptr %taken, i64 1 monotonic
  %is.left = icmp ult i64 %piece, %pieces
  br i1 %is.left, label %look, label %move.on
look:
  %is.untouched = icmp eq i64 %piece, 0
  %is.another = icmp ne i64 %turn, %own
  %is.abandoned = and i1 %is.untouched, %is.another
  br i1 %is.abandoned, label %note, label %run
note:
  %abandoned = getelementptr %Job, ptr %job, i64 0, i32 7
  atomicrmw add ptr %abandoned, i64 1 monotonic
  br label %run
run:
  %before = mul i64 %stretch, %pieces
  %number = add i64 %before, %piece
  %first.scaled = mul i64 %number, %blocks
  %end.scaled = add i64 %first.scaled, %blocks
  %first.wide = udiv i64 %first.scaled, %all
  %end.wide = udiv i64 %end.scaled, %all
  %first = trunc i64 %first.wide to i32
  %end = trunc i64 %end.wide to i32
  call void %kernel(ptr %slots, i32 %first, i32 %end)
  br label %take
move.on:
  %next.turn = add i64 %turn, 1
  %is.round = icmp eq i64 %next.turn, %last
  br i1 %is.round, label %done, label %take
done:
  ret void
}

; `fork` has the signature of OpenMP's GOMP_parallel, whose team has `team` threads. If it is null, `pool` helps.
; It gives how many of that team came too late to begin their own stretch.
define i64 @share(ptr %kernel, ptr %slots, i64 %blocks, i64 %threads, i64 %pieces, ptr %pool, ptr %fork, i32 %team)
    nounwind "probe-stack"="inline-asm" {
entry:
  %job = alloca %Job
  %lines = alloca %Line, i64 %threads
  %with.kernel = insertvalue %Job zeroinitializer, ptr %kernel, 0
  %with.slots = insertvalue %Job %with.kernel, ptr %slots, 1
  %with.blocks = insertvalue %Job %with.slots, i64 %blocks, 2
  %with.stretches = insertvalue %Job %with.blocks, i64 %threads, 3
  %with.pieces = insertvalue %Job %with.stretches, i64 %pieces, 4
  %with.lines = insertvalue %Job %with.pieces, ptr %lines, 6
  store %Job %with.lines, ptr %job
  br label %clear
clear:
  %line = phi i64 [0, %entry], [%next.line, %clear]
  %taken = getelementptr %Line, ptr %lines, i64 %line
  store i64 0, ptr %taken
  %next.line = add i64 %line, 1
  %is.clear = icmp eq i64 %next.line, %threads
  br i1 %is.clear, label %choose, label %clear
choose:
  %is.ours = icmp eq ptr %fork, null
  br i1 %is.ours, label %claim, label %theirs
theirs:
  call void %fork(ptr @work, ptr %job, i32 %team, i32 0)
  %abandoned = getelementptr %Job, ptr %job, i64 0, i32 7
  %late = load i64, ptr %abandoned
  ret i64 %late
claim:
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %was.busy = atomicrmw xchg ptr %busy, i64 1 acquire
  %is.free = icmp eq i64 %was.busy, 0
  br i1 %is.free, label %offer, label %alone
alone:
  call void @work(ptr %job)
  ret i64 0
offer:
  %wanted = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %helpers = sub i64 %threads, 1
  store ptr %job, ptr %pool
  store atomic i64 0, ptr %finished monotonic, align 8
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 %helpers, ptr %wanted release, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call void @work(ptr %job)
  %absent = atomicrmw xchg ptr %wanted, i64 0 acq_rel
  %present = sub i64 %helpers, %absent
  br label %check
check:
  %checks = phi i64 [0, %offer], [%next.checks, %wait], [%next.checks, %give.way]
  %count = load atomic i64, ptr %finished acquire, align 8
  %is.finished = icmp eq i64 %count, %present
  br i1 %is.finished, label %release, label %wait
wait:  ; a last piece ends within some tens of microseconds, unless its thread needs this core
  %next.checks = add i64 %checks, 1
  %is.late = icmp ugt i64 %checks, 100000
  br i1 %is.late, label %give.way, label %check
give.way:
  call i32 @sched_yield()
  br label %check
release:
  store atomic i64 0, ptr %busy release, align 8
  ret i64 0
}

; It is never freed.
define ptr @new_pool() nounwind {
entry:
  %end = getelementptr %Pool, ptr null, i64 1
  %size = ptrtoint ptr %end to i64
  %pool = call ptr @calloc(i64 1, i64 %size)
  %is.refused = icmp eq ptr %pool, null
  br i1 %is.refused, label %done, label %open
open:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 5
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %done
done:
  ret ptr %pool
}

; A thread of Python's may have a small stack, or be a greenlet, which `serve` would never leave. If the system refuses
; a thread, the others take its share.
define void @add_helper(ptr %pool) nounwind {
  %thread = alloca i64
  call i32 @pthread_create(ptr %thread, ptr null, ptr @serve, ptr %pool)
  ret void
}

; A helper's life. Waking takes longer than a short kernel, so it looks for the next job for a while before it sleeps.
define internal ptr @serve(ptr %pool) nounwind {
entry:
  %wanted = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 5
  br label %look
look:
  %looks = phi i64 [0, %entry], [%looks, %apply], [0, %help], [%next.looks, %idle], [0, %wake]
  %places = load atomic i64, ptr %wanted monotonic, align 8
  %is.full = icmp eq i64 %places, 0
  br i1 %is.full, label %idle, label %apply
apply:
  %fewer = sub i64 %places, 1
  %outcome = cmpxchg ptr %wanted, i64 %places, i64 %fewer acquire monotonic
  %is.taken.on = extractvalue { i64, i1 } %outcome, 1
  br i1 %is.taken.on, label %help, label %look
help:
  %job = load ptr, ptr %pool
  call void @work(ptr %job)
  atomicrmw add ptr %finished, i64 1 release
  br label %look
idle:
  call i32 @sched_yield()
  %next.looks = add i64 %looks, 1
  %is.tired = icmp ugt i64 %looks, 400
  br i1 %is.tired, label %lie.down, label %look
lie.down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  %latest = load atomic i64, ptr %wanted monotonic, align 8
  %is.quiet = icmp eq i64 %latest, 0
  br i1 %is.quiet, label %sleep, label %wake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %wake
wake:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}
