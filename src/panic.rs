//! Turning a panic into an error that says whose fault it is, and where it happened.
//!
//! Only a panic hook learns the place, so the first [`guard`] installs one. It keeps quiet about the
//! panics that a guard will catch, and hands all others to the hook that was there before.

use std::any::Any;
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind};
use std::sync::{Mutex, Once, PoisonError};
use tract_core::internal::*;

/// The error of a caught panic. `error.downcast_ref::<Panic>()` finds it under any context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Panic {
    pub message: String,
    /// A source file and a line. It is unknown if the app has since replaced the panic hook.
    pub place: Option<String>,
    /// Whether tract panicked, as it does on some malformed graphs and inputs. Any other panic is a bug of this crate.
    pub in_tract: bool,
}

impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Panic { message, place, in_tract } = self;
        match (place, in_tract) {
            (Some(place), true) => write!(f, "tract failed on this model or its input: {message} (at {place})"),
            (Some(place), false) => write!(f, "this is a bug in tract-quant, please report it: {message} (at {place})"),
            (None, _) => write!(f, "tract-quant or tract panicked: {message}"),
        }
    }
}

impl std::error::Error for Panic {}

thread_local! {
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// The latest panics. One may start on a pool's thread and be caught on another, with only its message to go by.
static RECENT: Mutex<Vec<Panic>> = Mutex::new(Vec::new());
const MAX_RECENT: usize = 64;

/// Runs `work`, and turns a panic in it into a [`Panic`] error.
pub fn guard<T>(work: impl FnOnce() -> TractResult<T>) -> TractResult<T> {
    static HOOK: Once = Once::new();
    // Where a panic aborts, the usual hook's message is all that anyone will see.
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(install_hook);
    }
    let outer = GUARDED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    GUARDED.set(outer);
    result.unwrap_or_else(|payload| {
        let (message, recent) = (message(&*payload), RECENT.lock().unwrap_or_else(PoisonError::into_inner));
        let seen = recent.iter().rfind(|panic| panic.message == message).cloned();
        Err(seen.unwrap_or(Panic { message, place: None, in_tract: false }).into())
    })
}

fn install_hook() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        let on_our_pool = std::thread::current().name().is_some_and(|name| name.starts_with("tract-quant-"));
        let caught = on_our_pool || GUARDED.try_with(Cell::get).unwrap_or(false);
        let panic = describe(info, caught);
        {
            let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
            if recent.len() == MAX_RECENT {
                recent.remove(0);
            }
            recent.push(panic);
        }
        if !caught {
            previous(info);
        }
    }));
}

fn message(payload: &dyn Any) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("no reason given").into()
}

/// Walking the stack is slow, and is done only if `thorough`.
fn describe(info: &PanicHookInfo, thorough: bool) -> Panic {
    let (file, line) = info.location().map_or(("", 0), |at| (at.file(), at.line()));
    // Cargo unpacks a crate into a folder of its name, and gives the crate being built relative paths.
    let parts: Vec<&str> = file.split(['/', '\\']).collect();
    let start = parts.iter().rposition(|&part| part == "src").unwrap_or(0).saturating_sub(1);
    let mut place = format!("{}:{line}", parts[start..].join("/"));
    let ours = ["src", "kernels"].contains(&parts[start]) || parts[start].starts_with("tract-quant");
    let mut in_tract = !ours && parts[start].starts_with("tract-");
    if thorough && !ours && !in_tract {
        // A library that both use has panicked, so the nearest caller in either is at fault.
        let trace = Backtrace::force_capture().to_string();
        let mut callers = trace.lines().filter_map(|frame| Some(frame.split_once(": ")?.1.trim_start_matches('<')));
        if let Some(caller) = callers.find(|name| name.starts_with("tract_") && !name.starts_with(module_path!())) {
            in_tract = !caller.starts_with("tract_quant");
            place = format!("{place}, called by {caller}");
        }
    }
    Panic { message: message(info.payload()), place: Some(place), in_tract }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caught<T>(work: impl FnOnce() -> T) -> Panic {
        let error = guard(|| Ok(work())).map(drop).context("outer").unwrap_err();
        error.downcast_ref::<Panic>().expect("the error is a panic").clone()
    }

    #[test]
    fn our_own_panic_is_a_bug_with_its_place() {
        let (panic, line) = (caught(|| panic!("broken {}", 7)), line!());
        assert_eq!((&*panic.message, panic.in_tract), ("broken 7", false));
        assert!(panic.to_string().contains("a bug") && panic.to_string().contains(&format!("src/panic.rs:{line}")));
    }

    #[test]
    fn a_panic_on_a_pool_keeps_its_place() {
        let pool = crate::Settings { threads: 2.try_into().ok(), ..Default::default() }.pool().unwrap();
        let (panic, line) = (caught(|| pool.install(|| panic!("on the pool"))), line!());
        assert_eq!(panic.place, Some(format!("src/panic.rs:{line}")));
    }

    #[test]
    fn a_panic_in_another_library_is_laid_to_its_caller() {
        let panic = caught(|| bytes::Bytes::new().slice(0..std::hint::black_box(9)));
        assert!(!panic.in_tract && panic.place.is_some(), "{panic}");
    }

    #[test]
    fn a_panic_of_tract_is_told_apart() {
        let panic = caught(|| TypedModel::default().node(3).id);
        assert!(panic.in_tract && panic.place.as_ref().unwrap().starts_with("tract-core"), "{panic}");
        assert!(!panic.to_string().contains("bug"));
    }
}
