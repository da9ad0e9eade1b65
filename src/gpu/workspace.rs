//! The buffers and bindings of one run, which the next run of like size uses again.

use super::Gpu;
use super::device::Shader;
use crate::ops::floats_mut;
use tract_core::internal::*;
use wgpu::{Buffer, BufferUsages};

/// The bytes that each dispatch's parameters may take, which every adapter accepts as an alignment.
const PARAMETERS: usize = 256;
/// The most workgroups along one axis of a dispatch.
const GRID: usize = 65_535;

/// A tensor of `f32` on the device. A buffer is free again once no value holds it.
#[derive(Clone, Debug)]
pub struct Value {
    pub buffer: Arc<Buffer>,
    pub shape: TVec<usize>,
}

impl Value {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Debug)]
struct Dispatch {
    shader: Shader,
    buffers: Vec<Buffer>,
    groups: usize,
    bound: Option<(wgpu::ComputePipeline, wgpu::BindGroup)>,
}

#[derive(Debug)]
pub struct Workspace {
    pub gpu: Arc<Gpu>,
    pool: Vec<Arc<Buffer>>,
    /// An upload happens before every dispatch, so each input needs a buffer to itself.
    inputs: Vec<Option<Arc<Buffer>>>,
    /// The first `recorded` are this run's, and the rest are left from the last.
    dispatches: Vec<Dispatch>,
    recorded: usize,
    words: Vec<u32>,
    parameters: Option<Buffer>,
    readback: Option<Buffer>,
}

impl Workspace {
    pub fn new(gpu: Arc<Gpu>) -> Workspace {
        Workspace {
            gpu,
            pool: vec![],
            inputs: vec![],
            dispatches: vec![],
            recorded: 0,
            words: vec![],
            parameters: None,
            readback: None,
        }
    }

    /// The smallest free buffer that holds `shape`, or a new one.
    pub fn value(&mut self, shape: &[usize]) -> TractResult<Value> {
        let bytes = shape.iter().fold(4usize, |bytes, &len| bytes.saturating_mul(len));
        let free = |buffer: &Arc<Buffer>| Arc::strong_count(buffer) == 1;
        let found = self
            .pool
            .iter()
            .filter(|buffer| free(buffer) && buffer.size() >= bytes as u64)
            .min_by_key(|buffer| buffer.size());
        let buffer = match found {
            Some(buffer) => buffer.clone(),
            None => {
                self.pool.push(self.gpu.storage(bytes)?.into());
                self.pool[self.pool.len() - 1].clone()
            }
        };
        Ok(Value { buffer, shape: shape.into() })
    }

    /// A `constant` input is sent only the first time.
    pub fn upload(&mut self, position: usize, shape: &[usize], bytes: &[u8], constant: bool) -> TractResult<Value> {
        self.inputs.resize(self.inputs.len().max(position + 1), None);
        let known = self.inputs[position].take().filter(|buffer| buffer.size() >= bytes.len() as u64);
        let sent = constant && known.is_some();
        let buffer = known.map_or_else(|| self.gpu.storage(bytes.len()).map(Arc::new), Ok)?;
        if !sent {
            self.gpu.queue.write_buffer(&buffer, 0, bytes);
        }
        Ok(Value { buffer: self.inputs[position].insert(buffer).clone(), shape: shape.into() })
    }

    /// `words` are the shader's uniform, and `buffers` its other bindings in order.
    pub fn dispatch(&mut self, shader: Shader, words: &[u32], buffers: &[&Buffer], groups: usize) {
        if groups == 0 {
            return;
        }
        self.words.extend(words);
        self.words.resize((self.recorded + 1) * PARAMETERS / 4, 0);
        let same = |old: &&mut Dispatch| old.shader == shader && old.buffers.iter().eq(buffers.iter().copied());
        match self.dispatches.get_mut(self.recorded).filter(same) {
            Some(old) => old.groups = groups,
            None => {
                let new = Dispatch { shader, buffers: buffers.iter().copied().cloned().collect(), groups, bound: None };
                self.dispatches.splice(self.recorded..self.dispatches.len().min(self.recorded + 1), [new]);
            }
        }
        self.recorded += 1;
    }

    /// Runs what has been recorded in one submission, which also copies `outputs` to where they can be read.
    /// Returns the number of dispatches.
    pub fn submit(&mut self, outputs: &[Value]) -> TractResult<usize> {
        let (gpu, count) = (&self.gpu, std::mem::take(&mut self.recorded));
        if grow(gpu, &mut self.parameters, count * PARAMETERS, BufferUsages::UNIFORM)? {
            self.dispatches.iter_mut().for_each(|dispatch| dispatch.bound = None);
        }
        grow(gpu, &mut self.readback, outputs.iter().map(|output| 4 * output.len()).sum(), BufferUsages::MAP_READ)?;
        let (parameters, readback) =
            self.parameters.as_ref().zip(self.readback.as_ref()).context("they were just made")?;
        gpu.queue.write_buffer(parameters, 0, bytemuck::cast_slice(&self.words));
        self.words.clear();

        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (index, Dispatch { shader, buffers, groups, bound }) in self.dispatches[..count].iter_mut().enumerate() {
            let (pipeline, group) = bound.get_or_insert_with(|| {
                let own = wgpu::BufferBinding {
                    buffer: parameters,
                    offset: (index * PARAMETERS) as u64,
                    size: (PARAMETERS as u64).try_into().ok(),
                };
                let resources = [wgpu::BindingResource::Buffer(own)]
                    .into_iter()
                    .chain(buffers.iter().map(Buffer::as_entire_binding));
                let entries: Vec<_> = (0..)
                    .zip(resources)
                    .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
                    .collect();
                let pipeline = gpu.pipeline(*shader);
                let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.get_bind_group_layout(0),
                    entries: &entries,
                });
                (pipeline, group)
            });
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, &*group, &[]);
            let lines = groups.div_ceil(GRID);
            pass.dispatch_workgroups(groups.div_ceil(lines) as u32, lines as u32, 1);
        }
        drop(pass);
        let mut offset = 0;
        for output in outputs {
            encoder.copy_buffer_to_buffer(&output.buffer, 0, readback, offset, 4 * output.len() as u64);
            offset += 4 * output.len() as u64;
        }
        let (sender, receiver) = std::sync::mpsc::channel();
        encoder.map_buffer_on_submit(readback, wgpu::MapMode::Read, .., move |mapped| _ = sender.send(mapped));
        gpu.finish([encoder.finish()])?;
        receiver.recv()??;
        Ok(count)
    }

    /// The `outputs` of the last submission.
    pub fn download(&self, outputs: &[Value]) -> TractResult<TVec<TValue>> {
        let readback = self.readback.as_ref().context("nothing was submitted")?;
        let view = readback.get_mapped_range(..)?;
        let mut rest: &[f32] = bytemuck::cast_slice(&view);
        let read = |output: &Value| {
            let mut tensor = crate::ops::output(&output.shape)?;
            floats_mut(&mut tensor).copy_from_slice(rest.split_off(..output.len()).context("it was sized for them")?);
            Ok(tensor.into())
        };
        let tensors = outputs.iter().map(read).collect();
        drop(view);
        readback.unmap();
        tensors
    }
}

/// Says whether it had to make a new buffer.
fn grow(gpu: &Gpu, buffer: &mut Option<Buffer>, bytes: usize, usage: BufferUsages) -> TractResult<bool> {
    let (small, most) =
        (buffer.as_ref().is_none_or(|buffer| buffer.size() < bytes as u64), gpu.device.limits().max_buffer_size);
    ensure!(
        bytes as u64 <= most,
        "outputs of {bytes} bytes are past the {most} that the GPU {} allows",
        gpu.adapter.name
    );
    if small {
        *buffer = Some(
            gpu.buffer(bytes.max(PARAMETERS).next_power_of_two().min(most as usize), usage | BufferUsages::COPY_DST),
        );
    }
    Ok(small)
}
