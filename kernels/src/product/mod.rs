//! Matrix products and convolutions over packed weights.
//!
//! A task is a chunk of rows times [`WIDTH`] output columns. A thread prepares a chunk's activations
//! once, for all the tasks and products that it goes on to run over them.

mod activations;
mod chunk;
mod epilogue;
mod float;
mod input;
mod integer;
mod pixels;
mod steps;

pub use input::Input;

use crate::buffer::{Disjoint, Scratch};
use crate::simd::{Job, Simd};
use crate::team::Tasks;
use crate::{Activation, Kernel, Packed, Team};
use activations::{SPANS, TRAILER, form};
use chunk::Chunk;
use epilogue::{Destination, Rows};
use float::FloatPanel;
use integer::IntegerPanel;
use std::cell::RefCell;

/// Output columns in a task: a whole number of panels on every kernel.
const WIDTH: usize = 64;

/// The most products that can share one input.
const MAX_PRODUCTS: usize = 4;

/// A chunk's activations should fill about half of the smallest common second-level cache.
const CHUNK_BYTES: usize = 300 << 10;
/// Each chunk decodes the weights again. On Zen 5, 132 rows are up to 4% slower than this.
const CHUNK_ROWS: usize = 204;

/// `activation(x · weightsᵀ * factors + bias)`.
#[derive(Clone, Copy, Debug)]
pub struct Affine<'a> {
    pub weights: &'a Packed,
    pub factors: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    pub activation: Activation,
}

/// `main * gate + residual`, then ReLU if `rectify`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    pub main: Affine<'a>,
    pub gate: Option<Affine<'a>>,
    /// Whether the output holds a residual to add to.
    pub residual: bool,
    pub rectify: bool,
    /// Values in a row of the output, and the first of them that this product writes.
    pub out_stride: usize,
    pub out_offset: usize,
}

impl<'a> Product<'a> {
    /// `x · weightsᵀ` and nothing more.
    pub fn plain(weights: &'a Packed) -> Self {
        let main = Affine { weights, factors: None, bias: None, activation: Activation::Identity };
        Product { main, gate: None, residual: false, rectify: false, out_stride: weights.rows(), out_offset: 0 }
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
    static PIXELS: RefCell<[Scratch; SPANS.len()]> = RefCell::default();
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
    /// For each span, the input's pixels rounded once, where that serves every tap.
    pixels: [Option<&'a [u8]>; SPANS.len()],
}

impl<'a> Plan<'a> {
    fn new(
        team: &Team,
        input: &'a Input<'a>,
        products: &'a [Product<'a>],
        outputs: &'a [Disjoint<'a, f32>; MAX_PRODUCTS],
        pixel_scratch: &'a mut [Scratch; SPANS.len()],
    ) -> Self {
        let (kernel, rows, cols) = (products[0].main.weights.kernel, input.rows(), input.cols());
        assert!(
            input
                .norm
                .is_none_or(|norm| input.window.is_pointwise() && [norm.scale.len(), cols] == [input.channels; 2])
        );
        let (mut used, mut floats, mut weights, mut tasks) = ([false; SPANS.len()], false, 0, 0);
        for product in products {
            assert!(product.out_offset + product.main.weights.rows() <= product.out_stride);
            tasks += product.tasks();
            for Affine { weights: packed, .. } in product.factors() {
                assert!(packed.kernel == kernel && packed.cols() == cols);
                assert!(packed.rows() == product.main.weights.rows());
                *packed.span().map_or(&mut floats, |span| &mut used[form(span)]) = true;
                weights += packed.rows() * cols;
            }
        }
        // Fetching a weight costs as much as multiplying it with about eight rows.
        let work = weights.saturating_mul(rows + 8);
        let threads = team.threads(work);

        let (mut pixels, mut row_bytes) = ([None; SPANS.len()], if floats { 4 * cols } else { 0 });
        for (span, scratch) in SPANS.into_iter().zip(pixel_scratch).filter(|&(span, _)| used[form(span)]) {
            let rounded =
                (input.window.taps() > 1).then(|| pixels::round(team, kernel, input, span, scratch)).flatten();
            pixels[form(span)] = rounded;
            row_bytes += if rounded.is_some() { input.used.len() } else { cols }.div_ceil(span) * (span + TRAILER);
        }
        let mut chunks = rows.div_ceil((CHUNK_BYTES / row_bytes).clamp(48, CHUNK_ROWS));
        // Threads that share a chunk each prepare it. Rows of their own are cheaper, where there are
        // enough to pay for each thread decoding all the weights.
        if rows >= 48 * threads || tasks < threads {
            chunks = chunks.next_multiple_of(threads);
        }
        // Twelve rows are whole tiles on every kernel.
        let chunk_rows = rows.div_ceil(chunks).next_multiple_of(if chunks <= threads { 4 } else { 12 });

        Plan { kernel, input, products, outputs, rows, chunk_rows, work, pixels }
    }

    fn tasks_per_chunk(&self) -> usize {
        self.products.iter().map(Product::tasks).sum()
    }

    fn panel<S: Simd>(&self, s: S, chunk: &mut Chunk, job: PanelJob) {
        match job.weights.span() {
            None => s.enter(FloatPanel { job, x: chunk.floats(s, self.input) }),
            Some(span) => {
                s.enter(IntegerPanel { job, x: chunk.integers(s, self.input, span, self.pixels[form(span)]) })
            }
        }
    }

    fn run(&self, team: &Team) {
        team.run(self.rows.div_ceil(self.chunk_rows) * self.tasks_per_chunk(), self.work, &|tasks| {
            WORKSPACE.with_borrow_mut(|workspace| self.kernel.run(Worker { plan: self, tasks, workspace }));
        });
    }
}

/// One thread's scratch.
#[derive(Default)]
struct Workspace {
    chunk: Chunk,
    weights: Scratch,
    sums: [Scratch; 2],
}

/// One panel's share of a task.
struct PanelJob<'a> {
    weights: &'a Packed,
    panel: usize,
    scratch: &'a mut Scratch,
    /// A panel wide, with a row for each of the task's.
    sums: &'a mut [f32],
    to: &'a Destination<'a>,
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
            let (product, out) = (&plan.products[index], &plan.outputs[index]);
            let (width, stride, count) = (product.main.weights.rows(), product.out_stride, rows.len());
            let [sums, gates] = sums.each_mut().map(|sums| sums.take::<f32>(count * S::PANEL));
            for col in (block * WIDTH..width.min((block + 1) * WIDTH)).step_by(S::PANEL) {
                let (panel, cols) = (col / S::PANEL, col..width.min(col + S::PANEL));
                if let Some(gate) = &product.gate {
                    let out = Rows { start: gates.as_mut_ptr(), stride: S::PANEL, count, ahead: 0 };
                    // SAFETY: `gates` has those rows, and is not read until this is gone.
                    let to = &unsafe { Destination::new(gate, cols.clone(), out) };
                    plan.panel(s, chunk, PanelJob { weights: gate.weights, panel, scratch, sums, to });
                }
                let first = first_row * stride + product.out_offset + col;
                let start = out.start_of(first..first + (count - 1) * stride + cols.len());
                let ahead = if cols.end < width { S::PANEL } else { count * stride - col };
                // SAFETY: no other task has these rows and columns of this output.
                let mut to = unsafe { Destination::new(&product.main, cols, Rows { start, stride, count, ahead }) };
                (to.gate, to.residual, to.rectify) = (product.gate.map(|_| &*gates), product.residual, product.rectify);
                plan.panel(s, chunk, PanelJob { weights: product.main.weights, panel, scratch, sums, to: &to });
            }
        }
    }
}
