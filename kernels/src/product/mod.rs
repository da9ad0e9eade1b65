//! Matrix products and convolutions over packed weights.
//!
//! A task is a chunk of rows times [`WIDTH`] output columns. A thread prepares a chunk's activations
//! once, for all the tasks and products that it goes on to run over them.

mod activations;
mod epilogue;
mod float;
mod integer;
mod steps;

use crate::buffer::{Disjoint, Scratch};
use crate::simd::{Job, Simd, prefetch};
use crate::team::Tasks;
use crate::tile::Strided;
use crate::{Activation, BLOCK, GROUP, Kernel, Packed, Precision, Team, Window};
use activations::{Assemble, Gather, Quantize, Tiling};
use epilogue::Epilogue;
use float::FloatPanel;
use integer::IntegerPanel;
use std::cell::RefCell;
use std::ops::Range;

/// Output columns in a task: a whole number of panels on every kernel.
const WIDTH: usize = 64;

/// The most products that can share one input.
const MAX_PRODUCTS: usize = 4;

/// A chunk's activations should fill about half of the smallest common second-level cache.
const CHUNK_BYTES: usize = 300 << 10;

/// The rows that go into a product: channels-last pixels, seen through a window.
#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub values: &'a [f32],
    /// Values in a pixel.
    pub channels: usize,
    /// The channels that take part: all, or one group of a convolution.
    pub used: Range<usize>,
    pub window: Window,
}

impl<'a> Input<'a> {
    /// Row-major rows of `cols` values.
    pub fn matrix(values: &'a [f32], cols: usize) -> Self {
        Input { values, channels: cols, used: 0..cols, window: Window::POINT }
    }

    pub fn rows(&self) -> usize {
        self.window.outputs(self.values.len() / self.channels)
    }

    pub fn cols(&self) -> usize {
        self.window.taps() * self.used.len()
    }

    /// Copies the listed rows into `out`, one after the other.
    pub fn read_rows(&self, rows: impl Iterator<Item = usize>, out: &mut [f32]) {
        let mut sources = Vec::new();
        for (row, out) in rows.zip(out.chunks_mut(self.cols())) {
            self.gather(row, &mut sources, out);
        }
    }

    #[inline(always)]
    fn pixel(&self, pixel: usize) -> &'a [f32] {
        &self.values[pixel * self.channels..][self.used.clone()]
    }

    #[inline(always)]
    fn gather(&self, row: usize, sources: &mut Vec<Option<usize>>, out: &mut [f32]) {
        let (width, used) = (&self.window.0[2], self.used.len());
        self.window.lines(row, sources);
        let (first, taps) = width.reach(row % width.output);
        for (line, out) in sources.iter().zip(out.chunks_exact_mut(width.taps * used)) {
            if line.is_none() || taps.len() < width.taps {
                out.fill(0.0);
            }
            let (Some(line), out) = (line, &mut out[taps.start * used..taps.end * used]) else { continue };
            if width.dilation == 1 && used == self.channels && !out.is_empty() {
                out.copy_from_slice(&self.values[(line + first) * used..][..out.len()]);
            } else {
                let pixels = (line + first..).step_by(width.dilation);
                out.chunks_exact_mut(used).zip(pixels).for_each(|(out, pixel)| out.copy_from_slice(self.pixel(pixel)));
            }
        }
    }
}

/// `activation(x · weightsᵀ + bias)`.
#[derive(Clone, Copy, Debug)]
pub struct Affine<'a> {
    pub weights: &'a Packed,
    pub bias: Option<&'a [f32]>,
    pub activation: Activation,
}

/// `main * gate + residual`, then ReLU if `rectify`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    pub main: Affine<'a>,
    pub gate: Option<Affine<'a>>,
    /// Laid out as the output is.
    pub residual: Option<&'a [f32]>,
    pub rectify: bool,
    /// Values in a row of the output, and the first of them that this product writes.
    pub out_stride: usize,
    pub out_offset: usize,
}

impl<'a> Product<'a> {
    /// `x · weightsᵀ` and nothing more.
    pub fn plain(weights: &'a Packed) -> Self {
        let main = Affine { weights, bias: None, activation: Activation::Identity };
        Product { main, gate: None, residual: None, rectify: false, out_stride: weights.rows(), out_offset: 0 }
    }

    fn factors(&self) -> impl Iterator<Item = &Affine<'a>> {
        std::iter::once(&self.main).chain(&self.gate)
    }

    fn tasks(&self) -> usize {
        self.main.weights.rows().div_ceil(WIDTH)
    }
}

/// Runs each product over `input`, into the output of the same index.
///
/// All weights must be packed for one kernel. A row's result does not depend on the other rows, or
/// on the team.
pub fn multiply(team: &Team, input: &Input, products: &[Product], outputs: &mut [&mut [f32]]) {
    assert!(products.len() == outputs.len());
    for (products, outputs) in products.chunks(MAX_PRODUCTS).zip(outputs.chunks_mut(MAX_PRODUCTS)) {
        let mut outputs = outputs.iter_mut();
        let outputs = std::array::from_fn(|_| Disjoint::new(outputs.next().map_or(&mut [], |out| out)));
        if input.rows() > 0 {
            PIXELS.with_borrow_mut(|pixels| Plan::new(team, input, products, &outputs, pixels).run(team));
        }
    }
}

thread_local! {
    static PIXELS: RefCell<[Scratch; 2]> = RefCell::default();
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// What the threads of one [`multiply`] share.
struct Plan<'a> {
    kernel: Kernel,
    input: &'a Input<'a>,
    products: &'a [Product<'a>],
    outputs: &'a [Disjoint<'a, f32>; MAX_PRODUCTS],
    rows: usize,
    chunk_rows: usize,
    work: usize,
    /// For each [`Precision`], the input's pixels rounded once, where that serves every tap.
    pixels: [Option<&'a [u8]>; 3],
}

impl<'a> Plan<'a> {
    fn new(
        team: &Team,
        input: &'a Input<'a>,
        products: &'a [Product<'a>],
        outputs: &'a [Disjoint<'a, f32>; MAX_PRODUCTS],
        pixel_scratch: &'a mut [Scratch; 2],
    ) -> Self {
        let (kernel, rows, cols) = (products[0].main.weights.kernel, input.rows(), input.cols());
        let (mut used, mut weights, mut tasks) = ([false; 3], 0, 0);
        for product in products {
            assert!(product.out_offset + product.main.weights.rows() <= product.out_stride);
            tasks += product.tasks();
            for Affine { weights: packed, .. } in product.factors() {
                assert!(packed.kernel == kernel && packed.cols() == cols);
                assert!(packed.rows() == product.main.weights.rows());
                used[packed.activations() as usize] = true;
                weights += packed.rows() * cols;
            }
        }
        // Fetching a weight costs as much as multiplying it with about eight rows.
        let work = weights.saturating_mul(rows + 8);
        let threads = team.threads(work);

        let row_bytes = if used[Precision::Float as usize] { 4 * cols } else { cols * 11 / 8 };
        let mut chunks = rows.div_ceil((CHUNK_BYTES / row_bytes).clamp(48, 132));
        // Threads that share a chunk each prepare it. Rows of their own are cheaper, where there are
        // enough to pay for each thread decoding all the weights.
        if rows >= 48 * threads || tasks < threads {
            chunks = chunks.next_multiple_of(threads);
        }
        // Twelve rows are whole tiles on every kernel.
        let chunk_rows = rows.div_ceil(chunks).next_multiple_of(if chunks <= threads { 4 } else { 12 });

        let mut pixels = [None; 3];
        for (precision, scratch) in [Precision::Per32, Precision::Per128].into_iter().zip(pixel_scratch) {
            let span = span(precision);
            if used[precision as usize] && input.window.taps() > 1 && input.used.len().is_multiple_of(span) {
                pixels[precision as usize] = Some(quantize_pixels(team, kernel, input, span, scratch));
            }
        }
        Plan { kernel, input, products, outputs, rows, chunk_rows, work, pixels }
    }

    fn tasks_per_chunk(&self) -> usize {
        self.products.iter().map(Product::tasks).sum()
    }

    fn run(&self, team: &Team) {
        team.run(self.rows.div_ceil(self.chunk_rows) * self.tasks_per_chunk(), self.work, &|tasks| {
            WORKSPACE.with_borrow_mut(|workspace| self.kernel.run(Worker { plan: self, tasks, workspace }));
        });
    }
}

fn span(precision: Precision) -> usize {
    if precision == Precision::Per128 { GROUP } else { BLOCK }
}

fn quantize_pixels<'a>(team: &Team, kernel: Kernel, input: &Input, span: usize, scratch: &'a mut Scratch) -> &'a [u8] {
    let input = Input { window: Window::POINT, ..input.clone() };
    let tiling = Tiling { span, steps: input.cols() / span, tile_rows: 1 };
    let out = scratch.take(tiling.bytes(input.rows()));
    team.rows(out, tiling.bytes(1), 16, &|first, out| {
        let rows = first..first + out.len() / tiling.bytes(1);
        WORKSPACE.with_borrow_mut(|space| {
            kernel.run(Quantize { input: &input, rows, tiling, gather: &mut space.chunk.gather, out })
        });
    });
    out
}

/// One thread's scratch.
#[derive(Default)]
struct Workspace {
    chunk: Chunk,
    weights: Scratch,
    sums: [Scratch; 2],
}

/// The activations of the rows in hand, in each [`Precision`] that has been asked for.
#[derive(Default)]
struct Chunk {
    rows: Range<usize>,
    ready: [bool; 3],
    forms: [Scratch; 3],
    gather: Gather,
}

impl Chunk {
    fn select(&mut self, rows: Range<usize>) {
        if self.rows != rows {
            (self.rows, self.ready) = (rows, [false; 3]);
        }
    }

    fn floats<'a>(&'a mut self, input: &Input<'a>) -> Strided<'a, f32> {
        if input.window.is_pointwise() {
            return Strided { values: input.values, stride: input.channels }.skip(self.rows.start, input.used.start);
        }
        let values = self.forms[Precision::Float as usize].take(self.rows.len() * input.cols());
        if !std::mem::replace(&mut self.ready[Precision::Float as usize], true) {
            for (row, out) in self.rows.clone().zip(values.chunks_mut(input.cols())) {
                input.gather(row, &mut self.gather.sources, out);
            }
        }
        Strided { values, stride: input.cols() }
    }

    fn integers<S: Simd>(&mut self, s: S, plan: &Plan, precision: Precision) -> (&[u8], Tiling) {
        let (input, span) = (plan.input, span(precision));
        let tiling = Tiling { span, steps: input.cols().div_ceil(span), tile_rows: S::ROWS };
        let out = self.forms[precision as usize].take(tiling.bytes(self.rows.len()));
        if !std::mem::replace(&mut self.ready[precision as usize], true) {
            let (rows, gather) = (self.rows.clone(), &mut self.gather);
            match plan.pixels[precision as usize] {
                Some(pixels) => s.enter(Assemble { input, pixels, rows, tiling, gather, out }),
                None => s.enter(Quantize { input, rows, tiling, gather, out }),
            }
        }
        (out, tiling)
    }
}

/// One panel's share of a task. `out` has rows of [`WIDTH`].
struct PanelJob<'a> {
    weights: &'a Packed,
    panel: usize,
    rows: usize,
    scratch: &'a mut Scratch,
    out: &'a mut [f32],
    destination: Destination,
}

/// Where a panel's first row of results will go, and its residual will come from. Those rows lie too
/// far apart for the processor to see them coming, so each tile asks for its own as it starts.
#[derive(Clone, Copy)]
struct Destination {
    starts: [*const f32; 2],
    stride: usize,
}

impl Destination {
    #[inline(always)]
    fn prefetch<S: Simd>(&self, rows: Range<usize>) {
        for row in rows {
            for line in (0..S::PANEL).step_by(16) {
                prefetch(self.starts[0].wrapping_add(row * self.stride + line).cast());
                prefetch(self.starts[1].wrapping_add(row * self.stride + line).cast());
            }
        }
    }
}

struct Worker<'a, 'b> {
    plan: &'a Plan<'a>,
    tasks: &'a mut Tasks<'b>,
    workspace: &'a mut Workspace,
}

impl Job for Worker<'_, '_> {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        let Worker { plan, tasks, workspace: Workspace { chunk, weights: scratch, sums } } = self;
        let per_chunk = plan.tasks_per_chunk();
        chunk.select(0..0);
        for task in tasks {
            let first_row = task / per_chunk * plan.chunk_rows;
            let rows = first_row..plan.rows.min(first_row + plan.chunk_rows);
            chunk.select(rows.clone());
            let (mut index, mut block) = (0, task % per_chunk);
            while block >= plan.products[index].tasks() {
                block -= plan.products[index].tasks();
                index += 1;
            }
            let product = &plan.products[index];
            let cols = block * WIDTH..product.main.weights.rows().min((block + 1) * WIDTH);
            let start = plan.outputs[index].as_ptr();
            let tensors = [start, product.residual.map_or(start, <[f32]>::as_ptr)];
            let mut sums = sums.each_mut().map(|sums| sums.take::<f32>(rows.len() * WIDTH));
            for (&Affine { weights, .. }, sums) in product.factors().zip(&mut sums) {
                for col in cols.clone().step_by(S::PANEL) {
                    let out = &mut sums[col - cols.start..];
                    let starts = tensors
                        .map(|start| start.wrapping_add(first_row * product.out_stride + product.out_offset + col));
                    let destination = Destination { starts, stride: product.out_stride };
                    let job = PanelJob { weights, panel: col / S::PANEL, rows: rows.len(), scratch, out, destination };
                    match weights.activations() {
                        Precision::Float => s.enter(FloatPanel { job, x: chunk.floats(plan.input) }),
                        precision => {
                            let (x, tiling) = chunk.integers(s, plan, precision);
                            s.enter(IntegerPanel { job, x, tiling });
                        }
                    }
                }
            }
            let [sums, gate_sums] = sums;
            // No other task has these rows and columns of this output.
            s.enter(Epilogue { product, rows, cols, sums, gate_sums, out: &plan.outputs[index] });
        }
    }
}
