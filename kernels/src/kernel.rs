//! The instruction sets, and the choice between them at run time.

use crate::simd::{self, Job, Simd};
use std::fmt;
use std::str::FromStr;

/// An instruction set that this processor has. Holding one is the proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    isa: Isa,
    always_folds: bool,
}

macro_rules! kernels {
    ($($(#[$cfg:meta])? $variant:ident($token:ty) = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Isa {
            $($(#[$cfg])? $variant($token),)*
        }

        impl Kernel {
            /// Every kernel that this processor can run, fastest first.
            pub fn available() -> Vec<Kernel> {
                let found = [$($(#[$cfg])? <$token>::detect().map(Isa::$variant),)*];
                found.into_iter().flatten().map(|isa| Kernel { isa, always_folds: false }).collect()
            }

            /// The name that [`FromStr`] accepts.
            pub fn name(self) -> &'static str {
                match self.isa {
                    $($(#[$cfg])? Isa::$variant(_) => $name,)*
                }
            }

            /// Output columns in a panel.
            pub(crate) fn panel(self) -> usize {
                match self.isa {
                    $($(#[$cfg])? Isa::$variant(_) => <$token>::PANEL,)*
                }
            }

            /// Whether this kernel rescales every 128 values where a weight allows it. By default, only those
            /// do for which that is cheaper than every 32.
            pub fn folds(self) -> bool {
                match self.isa {
                    $($(#[$cfg])? Isa::$variant(_) => self.always_folds || !<$token>::SATURATES,)*
                }
            }

            pub(crate) fn run<J: Job>(self, job: J) -> J::Output {
                match self.isa {
                    $($(#[$cfg])? Isa::$variant(token) => token.enter(job),)*
                }
            }
        }
    };
}

kernels! {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(simd::avx512::Avx512Vnni) = "avx512-vnni",
    #[cfg(target_arch = "x86_64")]
    AvxVnni(simd::avx2::AvxVnni) = "avx-vnni",
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::avx2::Avx2) = "avx2",
    #[cfg(target_arch = "aarch64")]
    I8mm(simd::neon::I8mm) = "neon-i8mm",
    #[cfg(target_arch = "aarch64")]
    Dot(simd::neon::Dot) = "neon-dot",
    #[cfg(target_arch = "aarch64")]
    Neon(simd::neon::Plain) = "neon",
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128", target_feature = "relaxed-simd"))]
    Relaxed(simd::wasm::Wasm) = "wasm-relaxed",
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128", not(target_feature = "relaxed-simd")))]
    Wasm(simd::wasm::Wasm) = "wasm-simd",
    Portable(simd::portable::Portable) = "portable",
}

impl Kernel {
    /// The fastest kernel that this processor can run.
    pub fn best() -> Kernel {
        Kernel::available()[0]
    }

    /// The same instructions, rounding activations as coarsely as each weight allows even where that is slower.
    /// An error that is measured with it holds for every processor.
    pub fn always_folding(self) -> Kernel {
        Kernel { always_folds: true, ..self }
    }
}

impl Default for Kernel {
    fn default() -> Kernel {
        Kernel::best()
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Kernel {
    type Err = String;

    fn from_str(name: &str) -> Result<Kernel, String> {
        let available = Kernel::available();
        available.iter().copied().find(|k| k.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|k| k.name()).collect();
            format!("this processor has no kernel {name:?}; it has {}", names.join(", "))
        })
    }
}
