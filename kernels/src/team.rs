//! Parallel loops that cost well under a microsecond to start.
//!
//! A model runs hundreds of short loops in a row, and waking a pool's thread for each would cost
//! more than it saves. So helpers are tasks on the pool that linger between loops, spinning. The
//! caller works too, and never waits for a helper that has not arrived.

use crate::buffer::Disjoint;
use rayon::ThreadPool;
use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

/// How long a helper waits for the next loop before it goes back to the pool.
const LINGER: Duration = Duration::from_micros(400);

/// Loops with fewer int8 multiply-adds than this, about 4 µs, stay on the caller's thread.
const WORTH_SHARING: usize = 500_000;

type Body<'a> = &'a (dyn Fn(&mut Tasks) + Sync);

/// The calling thread and, optionally, helpers from a pool.
#[derive(Default)]
pub struct Team {
    shared: Option<(Arc<ThreadPool>, Arc<Board>)>,
    /// One loop at a time.
    not_sync: PhantomData<Cell<()>>,
}

/// What a caller and its helpers share.
struct Board {
    /// Odd while a loop is open to helpers.
    epoch: Padded<AtomicUsize>,
    /// Helpers that may be reading `body`.
    busy: Padded<AtomicUsize>,
    body: AtomicPtr<Body<'static>>,
    panicked: AtomicBool,
    seats: Box<[Padded<Seat>]>,
}

/// One thread's share of a loop's tasks. Others take from it when their own runs out.
#[derive(Default)]
struct Seat {
    next: AtomicUsize,
    end: AtomicUsize,
    taken: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The indices of the tasks that fall to one thread: mostly a run of consecutive ones.
pub struct Tasks<'a> {
    seats: &'a [Padded<Seat>],
    seat: usize,
    emptied: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied < self.seats.len() {
            let seat = &self.seats[(self.seat + self.emptied) % self.seats.len()].0;
            // A locked addition waits for the prefetches in flight, and a thread on its own needs none.
            let task = if self.seats.len() > 1 {
                seat.next.fetch_add(1, Relaxed)
            } else {
                let task = seat.next.load(Relaxed);
                seat.next.store(task + 1, Relaxed);
                task
            };
            if task < seat.end.load(Relaxed) {
                return Some(task);
            }
            self.emptied += 1;
        }
        None
    }
}

impl Team {
    /// A team as large as `pool`, the caller included.
    pub fn new(pool: Arc<ThreadPool>) -> Team {
        let board = Board {
            epoch: Padded::default(),
            busy: Padded::default(),
            body: AtomicPtr::default(),
            panicked: AtomicBool::new(false),
            seats: (0..pool.current_num_threads()).map(|_| Padded::default()).collect(),
        };
        Team { shared: Some((pool, Arc::new(board))), not_sync: PhantomData }
    }

    /// Whether the helpers come from `pool`.
    pub fn draws_on(&self, pool: &Arc<ThreadPool>) -> bool {
        self.shared.as_ref().is_some_and(|(own, _)| Arc::ptr_eq(own, pool))
    }

    /// Threads worth using on a loop that costs about `work` int8 multiply-adds.
    pub(crate) fn threads(&self, work: usize) -> usize {
        match &self.shared {
            Some((_, board)) if work >= WORTH_SHARING => board.seats.len(),
            _ => 1,
        }
    }

    /// Calls `body` once on each thread that takes part, and returns when every task is done.
    pub(crate) fn run(&self, tasks: usize, work: usize, body: Body) {
        let Some((pool, board)) = self.shared.as_ref().filter(|_| tasks.min(self.threads(work)) > 1) else {
            let seat = Seat { end: tasks.into(), ..Seat::default() };
            return body(&mut Tasks { seats: &[Padded(seat)], seat: 0, emptied: 0 });
        };
        let count = board.seats.len();
        for (index, Padded(seat)) in board.seats.iter().enumerate() {
            seat.next.store((tasks * index).div_ceil(count), Relaxed);
            seat.end.store((tasks * (index + 1)).div_ceil(count), Relaxed);
        }
        board.body.store(std::ptr::from_ref(&body).cast_mut().cast(), Relaxed);
        let open = OpenLoop::new(board);
        for (index, Padded(seat)) in board.seats.iter().enumerate().skip(1) {
            if !seat.taken.load(Relaxed) {
                seat.taken.store(true, Relaxed);
                let board = board.clone();
                pool.spawn(move || board.help(index));
            }
        }
        body(&mut Tasks { seats: &board.seats, seat: 0, emptied: 0 });
        drop(open);
        assert!(!board.panicked.swap(false, Relaxed), "a helper thread panicked");
    }

    /// Calls `body` with runs of whole rows of `out`, and the index of each run's first row.
    /// `cost` is the work for each value.
    pub fn rows<T: Send>(&self, out: &mut [T], width: usize, cost: usize, body: &(dyn Fn(usize, &mut [T]) + Sync)) {
        if out.is_empty() {
            return;
        }
        let (rows, work) = (out.len() / width, out.len().saturating_mul(cost));
        let run = rows.div_ceil(4 * self.threads(work));
        let out = Disjoint::new(out);
        self.run(rows.div_ceil(run), work, &|tasks| {
            for first in tasks.map(|task| task * run) {
                // SAFETY: each task has its own rows, and runs once.
                body(first, unsafe { out.part(first * width..rows.min(first + run) * width) });
            }
        });
    }
}

/// Keeps a loop open to helpers. Dropping it, on a panic too, waits until none is inside.
struct OpenLoop<'a>(&'a Board);

impl<'a> OpenLoop<'a> {
    fn new(board: &'a Board) -> Self {
        board.epoch.0.fetch_add(1, SeqCst);
        OpenLoop(board)
    }
}

impl Drop for OpenLoop<'_> {
    fn drop(&mut self) {
        self.0.epoch.0.fetch_add(1, SeqCst);
        let mut spins = 0u32;
        while self.0.busy.0.load(SeqCst) != 0 {
            pause(&mut spins);
        }
    }
}

impl Board {
    fn help(&self, seat: usize) {
        let (mut served, mut idle_since, mut spins) = (0, Instant::now(), 0);
        loop {
            let epoch = self.epoch.0.load(SeqCst);
            if epoch % 2 == 1 && epoch != served {
                self.join(epoch, seat);
                (served, idle_since, spins) = (epoch, Instant::now(), 0);
            } else if pause(&mut spins) && idle_since.elapsed() > LINGER {
                return self.seats[seat].0.taken.store(false, Relaxed);
            }
        }
    }

    fn join(&self, epoch: usize, seat: usize) {
        self.busy.0.fetch_add(1, SeqCst);
        if self.epoch.0.load(SeqCst) == epoch {
            // SAFETY: the loop was still open after `busy` went up, so its `OpenLoop` will see that
            // and keep the body alive until `busy` comes down.
            let body = unsafe { *self.body.load(Relaxed) };
            let mut tasks = Tasks { seats: &self.seats, seat, emptied: 0 };
            if catch_unwind(AssertUnwindSafe(|| body(&mut tasks))).is_err() {
                self.panicked.store(true, Relaxed);
            }
        }
        self.busy.0.fetch_sub(1, SeqCst);
    }
}

/// Spins, and now and then yields, in case the thread awaited needs this core. Says if it yielded.
fn pause(spins: &mut u32) -> bool {
    *spins = spins.wrapping_add(1);
    let yields = spins.is_multiple_of(1024);
    if yields {
        std::thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}
