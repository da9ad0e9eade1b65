//! Memory for packed weights.
//!
//! Streaming through huge pages saves TLB misses, and packing into them saves page faults. Most
//! matrices are smaller than one, so on Linux they are laid end to end in shared regions.

use crate::buffer::Scratch;

/// The zeroed, aligned bytes of a packed matrix.
pub enum Storage {
    Heap(Scratch, usize),
    #[cfg(target_os = "linux")]
    Paged(paged::Pages),
}

impl Storage {
    pub fn zeroed(len: usize) -> Storage {
        #[cfg(target_os = "linux")]
        if let Some(pages) = paged::Pages::new(len) {
            return Storage::Paged(pages);
        }
        let mut heap = Scratch::default();
        heap.take::<u8>(len);
        Storage::Heap(heap, len)
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Storage::Heap(heap, len) => &heap.get()[..*len],
            #[cfg(target_os = "linux")]
            // SAFETY: the range is mapped, and belongs to this storage alone.
            Storage::Paged(pages) => unsafe { &*pages.bytes() },
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Storage::Heap(heap, len) => heap.take(*len),
            #[cfg(target_os = "linux")]
            // SAFETY: as in `bytes`.
            Storage::Paged(pages) => unsafe { &mut *pages.bytes() },
        }
    }
}

#[cfg(target_os = "linux")]
mod paged {
    use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
    use std::cell::RefCell;
    use std::ops::Range;
    use std::sync::{Arc, Weak};

    /// A model with no matrix this large is not worth a huge page.
    const SMALLEST: usize = 48 << 10;
    const REGION: usize = 32 << 20;
    /// The largest size that ordinary pages have.
    const PAGE: usize = 64 << 10;

    thread_local! {
        /// The region that this thread is filling, and how much of it is taken.
        static FILLING: RefCell<(Weak<MmapRaw>, usize)> = RefCell::default();
    }

    /// Bytes of a region that have never been handed out before.
    pub struct Pages {
        region: Arc<MmapRaw>,
        range: Range<usize>,
    }

    impl Pages {
        pub fn new(len: usize) -> Option<Pages> {
            if len < SMALLEST {
                return None;
            }
            FILLING.with_borrow_mut(|(filling, taken)| {
                let region = filling.upgrade().filter(|region| *taken + len <= region.len()).or_else(|| {
                    let map = MmapMut::map_anon(len.max(REGION)).ok()?;
                    let _ = map.advise(Advice::HugePage);
                    *taken = 0;
                    Some(Arc::new(map.into()))
                })?;
                let range = *taken..*taken + len;
                (*filling, *taken) = (Arc::downgrade(&region), range.end.next_multiple_of(64));
                Some(Pages { region, range })
            })
        }

        pub fn bytes(&self) -> *mut [u8] {
            std::ptr::slice_from_raw_parts_mut(
                self.region.as_mut_ptr().wrapping_add(self.range.start),
                self.range.len(),
            )
        }
    }

    /// A region lives as long as any matrix in it, so each gives its own pages back.
    impl Drop for Pages {
        fn drop(&mut self) {
            let base = self.region.as_ptr().addr();
            let start = (base + self.range.start).next_multiple_of(PAGE);
            if let Some(len @ 1..) = ((base + self.range.end) / PAGE * PAGE).checked_sub(start) {
                // SAFETY: these are whole pages within the range, which nothing reads again.
                let _ = unsafe { self.region.unchecked_advise_range(UncheckedAdvice::DontNeed, start - base, len) };
            }
        }
    }
}
