//! Threads that live for one call. A global pool would hang in a forked child.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread;

/// Work on fewer bytes than this is too short to be worth starting a thread, or releasing the GIL.
pub const LARGE_WORK: usize = 1 << 20;
/// Bytes of work in one task: small enough to balance threads, large enough to hide its lock.
pub const TASK_BYTES: usize = 256 << 10;
/// By default each thread gets at least this much work. With less, starting it takes longer than it saves.
const THREAD_BYTES: usize = 5 << 20;
/// A few threads saturate memory bandwidth.
const MAX_DEFAULT_THREADS: usize = 8;
const MAX_THREADS: usize = 256;

/// The process id in the high 32 bits, and the number of busy threads in the low 32. A forked child has none of its
/// parent's threads: it sees that the id is not its own, and counts from zero.
static BUSY: AtomicU64 = AtomicU64::new(0);

fn this_process() -> u64 {
    u64::from(std::process::id()) << 32
}

fn count_in(busy: u64) -> usize {
    if busy >> 32 << 32 == this_process() { busy as u32 as usize } else { 0 }
}

/// Adds to the count of threads at work, callers included.
fn add_busy(change: isize) {
    let update = |busy| Some(this_process() | count_in(busy).saturating_add_signed(change) as u64);
    _ = BUSY.fetch_update(Relaxed, Relaxed, update);
}

fn cores() -> usize {
    // Asking reads cgroup files. An atomic, unlike a `OnceLock`, cannot be left locked by a fork.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

/// Whether threads can start. glibc aborts the process if a new thread gets a stack, and then no memory for
/// its thread-local data. So this first maps, and unmaps, much more memory than they need.
fn has_room_for(threads: usize) -> bool {
    memmap2::MmapMut::map_anon(threads * (8 << 20)).is_ok()
}

/// The threads that one call may use, counted as busy until it is dropped.
pub struct Workers {
    size: usize,
    /// What was added to [`BUSY`], to be subtracted again on drop.
    counted: isize,
    /// Whether the threads start far apart in the list of tasks.
    spread: bool,
    /// Whether the extra threads stop when other calls need their cores.
    gives_way: bool,
}

impl Workers {
    /// Unless a number of threads is `requested`, uses only the cores that other calls leave idle.
    pub fn new(requested: Option<usize>, bytes: usize) -> Self {
        let useful = (bytes / if requested.is_some() { LARGE_WORK } else { THREAD_BYTES }).clamp(1, MAX_THREADS);
        let size = match requested {
            _ if useful == 1 => 1,
            Some(threads) => threads.clamp(1, useful),
            None => cores().saturating_sub(count_in(BUSY.load(Relaxed))).clamp(1, useful.min(MAX_DEFAULT_THREADS)),
        };
        // Small work is over too soon for other calls to plan around it.
        let counted = if bytes < LARGE_WORK { 0 } else { size as isize };
        if counted > 0 {
            add_busy(counted);
        }
        Self { size, counted, spread: true, gives_way: requested.is_none() }
    }

    /// Starts every thread at the first task, for a search. By default they start far apart, so
    /// that no two fault in the same huge page.
    pub fn in_order(mut self) -> Self {
        self.spread = false;
        self
    }

    /// Runs the tasks. If some fail, returns the error of the earliest, whatever the timing.
    pub fn run<T: Send, E: Send>(
        self,
        tasks: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if self.size == 1 || !has_room_for(self.size) {
            return tasks.into_iter().try_for_each(work);
        }
        let tasks: Vec<_> = tasks.into_iter().map(|task| Mutex::new(Some(task))).collect();
        let first_failure = AtomicUsize::new(usize::MAX);
        let failure = Mutex::new(None);
        let take_tasks = |worker: usize| {
            let first = if self.spread { worker * tasks.len() / self.size } else { 0 };
            for index in (first..tasks.len()).chain(0..first) {
                if worker > 0 && self.gives_way && count_in(BUSY.load(Relaxed)) > cores() {
                    return;
                }
                if index > first_failure.load(Relaxed) {
                    continue;
                }
                let task = tasks[index].try_lock().ok().and_then(|mut slot| slot.take());
                if let Some(Err(error)) = task.map(&work) {
                    let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
                    if index < first_failure.fetch_min(index, Relaxed) {
                        *failure = Some(error);
                    }
                }
            }
        };
        thread::scope(|scope| {
            for worker in 1..self.size {
                // If a thread cannot start, the others take its tasks.
                let _ = thread::Builder::new().spawn_scoped(scope, move || take_tasks(worker));
            }
            take_tasks(0);
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.counted > 0 {
            add_busy(-self.counted);
        }
    }
}

/// Cuts `whole` into ranges of at most `step`.
pub fn ranges(whole: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(step).map(move |start| start..whole.end.min(start + step))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut runs = vec![0; 1000];
        let count = |runs: &mut i32| {
            *runs += 1;
            Ok::<_, ()>(())
        };
        Workers::new(Some(4), usize::MAX).run(&mut runs, count).unwrap();
        assert_eq!(runs, vec![1; 1000]);
    }

    #[test]
    fn a_count_that_another_process_left_is_ignored() {
        let parent = u64::from(std::process::id() + 1) << 32;
        assert_eq!(count_in(parent | 7), 0);
        assert_eq!(count_in(this_process() | 7), 7);
    }

    #[test]
    fn the_earliest_error_wins() {
        for _ in 0..100 {
            let fail_late = |task| if task >= 240 { Err(task) } else { Ok(()) };
            assert_eq!(Workers::new(Some(4), usize::MAX).run(0..1000, fail_late), Err(240));
        }
    }
}
