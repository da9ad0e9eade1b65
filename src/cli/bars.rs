//! Progress bars on stderr. They are hidden when that is not a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tract_quant::Progress;

pub struct Bars(Mutex<Option<ProgressBar>>);

impl Bars {
    pub fn new() -> Bars {
        Bars(Mutex::new(None))
    }

    fn current(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        self.current().take();
    }
}

impl Progress for Bars {
    fn stage(&self, name: &'static str, total: u64) {
        self.clear();
        let style = ProgressStyle::with_template("{msg:18} [{bar:36}] {percent:>3}%  {eta} left")
            .expect("the template is valid");
        let bar = ProgressBar::new(total)
            .with_style(style.progress_chars("=> "))
            .with_message(name)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        *self.current() = Some(bar);
    }

    fn advance(&self, units: u64) {
        self.current().iter().for_each(|bar| bar.inc(units));
    }
}
