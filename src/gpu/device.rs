//! The process's one device, its shaders, and its errors.

use serde::Serialize;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tract_core::internal::*;
use wgpu::util::DeviceExt;

/// The adapter that models run on.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Adapter {
    pub name: String,
    /// Such as `vulkan` or `metal`.
    pub backend: String,
    /// Whether the processor only pretends to be a GPU, which is far slower than using it directly.
    pub software: bool,
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}{}", self.name, self.backend, if self.software { ", a software adapter" } else { "" })
    }
}

/// The fastest adapter there is, or an error if there is none. `WGPU_BACKEND` narrows the choice.
pub fn adapter() -> TractResult<Adapter> {
    Ok(Gpu::shared()?.adapter.clone())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shader {
    /// These three read weights of this many bits.
    Vector(u32),
    Matrix(u32),
    Lookup(u32),
    Attention,
    Norm,
    Rotary,
    Elements,
}

impl Shader {
    fn source(self) -> String {
        const WEIGHTS: &str = include_str!("shaders/weights.wgsl");
        const PRODUCT: &str = include_str!("shaders/product.wgsl");
        let (bits, parts): (u32, &[&str]) = match self {
            Shader::Vector(bits) => (bits, &[WEIGHTS, PRODUCT, include_str!("shaders/vector.wgsl")]),
            Shader::Matrix(bits) => (bits, &[WEIGHTS, PRODUCT, include_str!("shaders/matrix.wgsl")]),
            Shader::Lookup(bits) => (bits, &[WEIGHTS, include_str!("shaders/lookup.wgsl")]),
            Shader::Attention => (0, &[include_str!("shaders/attention.wgsl")]),
            Shader::Norm => (0, &[include_str!("shaders/norm.wgsl")]),
            Shader::Rotary => (0, &[include_str!("shaders/rotary.wgsl")]),
            Shader::Elements => (0, &[include_str!("shaders/elements.wgsl")]),
        };
        format!("const BITS = {bits}u;\n{}\n{}", include_str!("shaders/common.wgsl"), parts.join("\n"))
    }
}

#[derive(Debug)]
pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub adapter: Adapter,
    /// The most bytes that a shader can see of one buffer.
    pub limit: usize,
    pipelines: Mutex<HashMap<Shader, wgpu::ComputePipeline>>,
    /// Why the device cannot be used any more.
    lost: Arc<Mutex<Option<String>>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// A lost device is replaced for the models that are loaded afterwards.
    pub fn shared() -> TractResult<Arc<Gpu>> {
        static SHARED: Mutex<Option<Arc<Gpu>>> = Mutex::new(None);
        let mut shared = lock(&SHARED);
        match shared.as_ref().filter(|gpu| lock(&gpu.lost).is_none()) {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(shared.insert(Gpu::open()?.into()).clone()),
        }
    }

    pub fn open() -> TractResult<Gpu> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let found = pollster::block_on(instance.request_adapter(&options));
        let found = found.map_err(|_| anyhow!("there is no GPU adapter with a Vulkan, Metal or DirectX 12 driver"))?;
        let (info, limits) = (found.get_info(), found.limits());
        // Shaders count bytes in 32 bits.
        let limit = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) as usize / 16 * 16;
        let request = found.request_device(&wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() });
        let (device, queue) =
            pollster::block_on(request).with_context(|| format!("cannot open the GPU {}", info.name))?;
        let lost = Arc::<Mutex<Option<String>>>::default();
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, message| *lock(&on_loss) = Some(format!("{reason:?} {message}")));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| *lock(&on_error) = Some(error.to_string())));
        let adapter = Adapter {
            name: info.name,
            backend: info.backend.to_string(),
            software: info.device_type == wgpu::DeviceType::Cpu,
        };
        Ok(Gpu { device, queue, adapter, limit, pipelines: Mutex::default(), lost })
    }

    /// Runs `work`, and returns whatever went wrong on the device meanwhile in place of its result.
    pub fn checked<T>(&self, work: impl FnOnce() -> TractResult<T>) -> TractResult<T> {
        let [invalid, full] = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::OutOfMemory]
            .map(|kind| self.device.push_error_scope(kind));
        let result = crate::graph::guard(work);
        let (full, invalid, name) =
            (pollster::block_on(full.pop()), pollster::block_on(invalid.pop()), &self.adapter.name);
        ensure!(full.is_none(), "the GPU {name} has too little memory for this model");
        if let Some(why) = &*lock(&self.lost) {
            bail!("the GPU {name} was lost ({}); load the model again", why.trim());
        }
        invalid.map_or(result, |error| Err(anyhow!("the GPU {name} refused the work: {error}")))
    }

    pub fn pipeline(&self, shader: Shader) -> wgpu::ComputePipeline {
        let compile = || {
            let module = self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(shader.source().into()),
            });
            let compilation_options =
                wgpu::PipelineCompilationOptions { zero_initialize_workgroup_memory: false, ..Default::default() };
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options,
                cache: None,
            })
        };
        lock(&self.pipelines).entry(shader).or_insert_with(compile).clone()
    }

    fn fits(&self, bytes: usize) -> TractResult<()> {
        ensure!(
            bytes <= self.limit,
            "a tensor of {bytes} bytes is past the {} that the GPU {} allows",
            self.limit,
            self.adapter.name
        );
        Ok(())
    }

    /// A buffer for `bytes` of values, with room to grow.
    pub fn storage(&self, bytes: usize) -> TractResult<wgpu::Buffer> {
        use wgpu::BufferUsages as Usage;
        self.fits(bytes)?;
        Ok(self.buffer(
            bytes.next_power_of_two().clamp(16, self.limit),
            Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
        ))
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    pub fn constant(&self, bytes: &[u8]) -> TractResult<wgpu::Buffer> {
        self.fits(bytes.len())?;
        let contents = if bytes.is_empty() { &[0; 16] } else { bytes };
        Ok(self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage: wgpu::BufferUsages::STORAGE,
        }))
    }

    /// Submits `commands`, and waits for them.
    pub fn finish(&self, commands: impl IntoIterator<Item = wgpu::CommandBuffer>) -> TractResult<()> {
        let submission_index = Some(self.queue.submit(commands));
        self.device.poll(wgpu::PollType::Wait { submission_index: submission_index.flatten(), timeout: None })?;
        Ok(())
    }

    /// Bytes a second that it reads and writes, together, when it copies large buffers.
    pub fn bandwidth(&self) -> TractResult<f64> {
        const COPIES: usize = 8;
        let bytes = self.limit.min(256 << 20);
        self.checked(|| {
            let (from, to, mut best) = (self.storage(bytes)?, self.storage(bytes)?, 0.0f64);
            for _ in 0..4 {
                let (mut encoder, start) = (self.device.create_command_encoder(&Default::default()), Instant::now());
                (0..COPIES).for_each(|_| encoder.copy_buffer_to_buffer(&from, 0, &to, 0, bytes as u64));
                self.finish([encoder.finish()])?;
                best = best.max((2 * COPIES * bytes) as f64 / start.elapsed().as_secs_f64());
            }
            Ok(best)
        })
    }
}
