//! From a file or a portable graph to something that runs.

use crate::ops::conditions::Conditions;
use crate::ops::{Dispatch, Linear};
use crate::panic::guard;
use crate::passes::{self, Replacement};
use crate::stored::Stored;
use crate::weight::{Arithmetic, Values, Weight};
#[cfg(feature = "onnx")]
use crate::{graph::fits_any_size, onnx::Document, panic::Panic};
use bytes::Bytes;
use rayon::ThreadPool;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use tract_core::internal::*;
use tract_linalg::multithread::Executor;
use tract_quant_kernels::Kernel;

/// Helpers spin while they wait for work, so beyond this many, threads without a core only starve those that have work.
const FEW_THREADS: usize = 8;

/// How a model runs.
///
/// ```
/// let settings = tract_quant::Settings { threads: 1.try_into().ok(), ..Default::default() };
/// let model = settings.load("models/digits.onnx")?;
/// assert_eq!(tract_quant::output_names(model.model()), ["logits"]);
/// # Ok::<(), tract_quant::prelude::TractError>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// By default, the cores that this process may use. No more are started than that, or than 8 if that is more.
    pub threads: Option<NonZeroUsize>,
    /// By default, the best that this processor has.
    pub kernel: Kernel,
    /// Whether to keep activations in float, rather than round them to int8.
    pub float_activations: bool,
    pub device: Device,
}

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    /// The ops that have a shader run on the [adapter](crate::gpu::adapter), and the rest on the processor.
    #[cfg(feature = "gpu")]
    Gpu,
}

/// Loads an ONNX or NNEF file, quantized or not, with the default [`Settings`].
pub fn load(path: impl AsRef<Path>) -> TractResult<Arc<TypedRunnableModel>> {
    Settings::default().load(path)
}

/// Loads an ONNX or NNEF model from memory, such as a `Vec<u8>` or the slice of `include_bytes!`.
pub fn load_bytes(bytes: impl Into<Bytes>) -> TractResult<Arc<TypedRunnableModel>> {
    Settings::default().load_bytes(bytes)
}

/// Reads an ONNX or NNEF file into a tract graph, including the exports that tract's own importer refuses.
/// Nothing is optimized.
pub fn import(path: impl AsRef<Path>) -> TractResult<TypedModel> {
    let stored = Stored::open(path.as_ref())?;
    guard(|| stored.import())
}

impl Settings {
    /// As [`load`], with these settings.
    pub fn load(&self, path: impl AsRef<Path>) -> TractResult<Arc<TypedRunnableModel>> {
        let stored = Stored::open(path.as_ref())?;
        self.load_stored(&stored).with_context(|| format!("cannot run {}", path.as_ref().display()))
    }

    /// As [`load_bytes`], with these settings.
    pub fn load_bytes(&self, bytes: impl Into<Bytes>) -> TractResult<Arc<TypedRunnableModel>> {
        self.load_stored(&Stored::from_bytes(bytes.into())?)
    }

    /// What the `quant` runtime does, with these settings.
    pub fn prepare(&self, model: TypedModel) -> TractResult<Arc<TypedRunnableModel>> {
        self.prepare_with(model, &RunOptions::default())
    }

    fn prepare_with(&self, mut model: TypedModel, options: &RunOptions) -> TractResult<Arc<TypedRunnableModel>> {
        guard(|| {
            passes::find(&mut model)?;
            passes::lower(&mut model, self.arithmetic())?;
            let nodes = passes::graphs(&model).into_iter().flat_map(TypedModel::nodes);
            let products: Vec<_> = nodes
                .filter(|_| self.device == Device::Cpu)
                .filter_map(|node| node.op_as::<Linear>())
                .flat_map(Linear::projections)
                .collect();
            self.side_by_side(|| (), &products, |projection| _ = projection.weight.packed(self.arithmetic()))?;
            self.plan(model, options)
        })
    }

    pub(crate) fn load_stored(&self, stored: &Stored) -> TractResult<Arc<TypedRunnableModel>> {
        guard(|| match stored {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => self.load_onnx(document),
            Stored::Nnef(..) => self.plan(self.lower_stored(stored)?, &RunOptions::default()),
        })
    }

    /// A graph that is not right for every size runs inside an op that types the model again for the others.
    #[cfg(feature = "onnx")]
    fn load_onnx(&self, document: &Document) -> TractResult<Arc<TypedRunnableModel>> {
        #[cfg(feature = "gpu")]
        if self.device == Device::Gpu {
            crate::gpu::Gpu::shared()?;
        }
        let (template, options) = (document.template(), RunOptions::default());
        let (symbolic, lowered) = self.while_packing(document, || {
            let model = template.import()?;
            let symbolic = (0..model.inputs.len()).any(|at| model.input_fact(at).is_ok_and(|x| !x.shape.is_concrete()));
            TractResult::Ok((symbolic, guard(|| self.lower(model))))
        })??;
        let general = match lowered.and_then(|model| guard(|| self.optimize(model))) {
            Ok(model) if Dispatch::of(&model).is_some() || fits_any_size(&model) => return self.order(model, &options),
            Ok(model) => Ok(Conditions::plan(model, &options)?),
            // tract's passes fail on some symbolic lengths, and not on the numbers.
            Err(error) if symbolic && error.downcast_ref::<Panic>().is_none_or(|panic| panic.in_tract) => Err(error),
            Err(error) => return Err(error),
        };
        self.plan(template.dispatch(general)?, &options)
    }

    /// Packs the weights while `work` runs, one at a time, leaving no other copy of them in memory.
    #[cfg(feature = "onnx")]
    fn while_packing<T>(&self, document: &Document, work: impl FnOnce() -> T) -> TractResult<T> {
        let products = document.sites.iter().filter(|site| site.ops != ["Gather"] && self.device == Device::Cpu);
        let mut weights: Vec<Arc<Weight>> = products.filter_map(|site| site.weight.clone()).collect();
        largest_first(&mut weights);
        let pack = |weight: &Arc<Weight>| {
            weight.packed(self.arithmetic());
            document.file.release_pages();
        };
        Ok(self.side_by_side(work, &weights, pack)?.0)
    }

    pub(crate) fn lower(&self, mut model: TypedModel) -> TractResult<TypedModel> {
        passes::lower(&mut model, self.arithmetic()).map(|()| model)
    }

    /// The fused graph. Its weights are packed meanwhile, one at a time, and leave no other copy in memory.
    pub(crate) fn lower_stored(&self, stored: &Stored) -> TractResult<TypedModel> {
        let lower = |model: TractResult<TypedModel>| self.lower(model?);
        let pack = |weight: &Weight| {
            let packed = weight.packed(self.arithmetic());
            stored.release_pages();
            packed
        };
        match stored {
            _ if self.device != Device::Cpu => lower(stored.import()),
            Stored::Nnef(archive, _) if archive.described().is_some() => {
                let mut sites: Vec<Arc<Weight>> =
                    (0..archive.entries().len()).map(|site| archive.stand_in(site)).collect::<TractResult<_>>()?;
                let stand_ins = sites.clone();
                largest_first(&mut sites);
                let read = |stand_in: &Arc<Weight>| -> TractResult<Arc<Weight>> {
                    let weight = archive.weight(stand_in.site)?;
                    stored.release_pages();
                    Ok(if archive.entries()[weight.site].ops == ["Gather"] {
                        weight
                    } else {
                        weight.with(Values::Packed(pack(&weight)))
                    })
                };
                let (model, weights) = self.side_by_side(|| lower(archive.graph(stand_ins)), &sites, read)?;
                let (mut model, mut replacements) = (model?, vec![None; sites.len()]);
                for weight in weights {
                    let weight = weight?;
                    let site = weight.site;
                    replacements[site] = Some(Replacement { weight, bias: None });
                }
                let quantized = archive.entries().iter().any(|entry| entry.bits.is_some());
                passes::swap(&mut model, &replacements, quantized && !self.float_activations);
                Ok(model)
            }
            Stored::Nnef(..) => lower(stored.import()),
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => self.while_packing(document, || lower(document.import()))?,
        }
    }

    /// Runs `one` on this thread, and `each` on every item on whichever thread is free. Their results come in any order.
    fn side_by_side<A, T: Sync, B: Send>(
        &self,
        one: impl FnOnce() -> A,
        items: &[T],
        each: impl Fn(&T) -> B + Send + Sync,
    ) -> TractResult<(A, Vec<B>)> {
        let (queue, results) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            std::iter::from_fn(next)
                .map(&each)
                .for_each(|result| results.lock().unwrap_or_else(PoisonError::into_inner).push(result))
        };
        // What `one` frees is then in the heap that the caller's runs will allocate from.
        let own = || (one(), work()).0;
        let first = match self.thread_count() {
            1 => own(),
            threads => self.pool()?.in_place_scope(|scope| {
                (1..threads).for_each(|_| scope.spawn(|_| work()));
                own()
            }),
        };
        Ok((first, results.into_inner().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Finishes a lowered graph, and orders its ops.
    pub(crate) fn plan(&self, model: TypedModel, options: &RunOptions) -> TractResult<Arc<TypedRunnableModel>> {
        self.order(self.optimize(model)?, options)
    }

    fn optimize(&self, mut model: TypedModel) -> TractResult<TypedModel> {
        for op in model.nodes_mut().iter_mut().filter_map(|node| node.op_as_mut::<Dispatch>()) {
            let settings = *self;
            op.optimize_with(Arc::new(move |model| guard(|| settings.optimize(settings.lower(model)?))));
        }
        passes::finish(&mut model, self.kernel)?;
        match self.device {
            Device::Cpu => {}
            #[cfg(feature = "gpu")]
            Device::Gpu => crate::gpu::place(&mut model, &crate::gpu::Gpu::shared()?)?,
        }
        model.optimize()?;
        passes::each_graph(&mut model, &mut passes::mend_optimized)?;
        Ok(model)
    }

    fn order(&self, model: TypedModel, options: &RunOptions) -> TractResult<Arc<TypedRunnableModel>> {
        keep_buffers_between_runs();
        let executor = options.executor.clone().map_or_else(|| self.executor(), Ok)?;
        Conditions::plan(model, &RunOptions { executor: Some(executor), ..options.clone() })
    }

    /// The same settings for the processor.
    pub fn on_cpu(&self) -> Settings {
        Settings { device: Device::Cpu, ..*self }
    }

    pub(crate) fn arithmetic(&self) -> Arithmetic {
        Arithmetic { kernel: self.kernel, float_activations: self.float_activations, frugal: false }
    }

    /// The number of threads that these settings come to.
    pub fn thread_count(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        match self.threads.map(NonZeroUsize::get) {
            Some(threads @ ..=FEW_THREADS) => threads,
            Some(threads) => threads.min(cores().max(FEW_THREADS)),
            None => cores(),
        }
    }

    pub(crate) fn executor(&self) -> TractResult<Executor> {
        Ok(if self.thread_count() == 1 { Executor::SingleThread } else { Executor::MultiThread(self.pool()?) })
    }

    /// The one pool of this size, which every model and every quantizer shares.
    pub(crate) fn pool(&self) -> TractResult<Arc<ThreadPool>> {
        static POOLS: Mutex<Vec<Arc<ThreadPool>>> = Mutex::new(Vec::new());
        let (mut pools, threads) = (POOLS.lock().unwrap_or_else(PoisonError::into_inner), self.thread_count());
        if let Some(pool) = pools.iter().find(|pool| pool.current_num_threads() == threads) {
            return Ok(pool.clone());
        }
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("tract-quant-{index}"));
        pools.push(Arc::new(pool.build().with_context(|| format!("cannot start {threads} threads"))?));
        Ok(pools[pools.len() - 1].clone())
    }
}

/// While a weight is packed it is in memory twice, which for a large one costs least at the start. The
/// rest stay in the order of their use, so that a product's prefetching runs on into the next one's.
fn largest_first(weights: &mut [Arc<Weight>]) {
    weights.sort_by_key(|weight| std::cmp::Reverse((weight.rows() * weight.cols()) >> 23));
}

/// By default tract keeps only small buffers from run to run, and the page faults of the large ones
/// cost ResNet-50 a tenth of its time. The setting is the process's, so a choice of the app's stands.
fn keep_buffers_between_runs() {
    use tract_data::{buffer_cache::TRACT_BUFFER_CACHE_MAX_BLOCK as LIMIT, knobs::KnobSource};
    if LIMIT.source() == KnobSource::Default {
        LIMIT.set(64 << 20);
    }
}

/// The tract runtime that is registered as `quant`. It fuses the graph and packs its weights, and
/// quantizes nothing. Without an executor in its options, it uses every core.
#[derive(Debug)]
pub struct QuantRuntime;

impl Runtime for QuantRuntime {
    fn name(&self) -> StaticName {
        "quant".into()
    }

    fn check(&self) -> TractResult<()> {
        Ok(())
    }

    fn prepare_with_options(&self, model: TypedModel, options: &RunOptions) -> TractResult<Box<dyn Runnable>> {
        Ok(Box::new(Settings::default().prepare_with(model, options)?))
    }
}

register_runtime!(QuantRuntime = QuantRuntime);
