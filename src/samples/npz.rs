//! NumPy's files: `.npz`, with an array for each input or output, and `.npy` for a model with one input.

use super::sample::expected;
use super::{Sample, has_extension, is_directly_in, list, unused};
use crate::graph::output_names;
use crate::interface::Interface;
use crate::output::{Staging, check_target, files_under, folder_of};
use crate::progress::Progress;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};
use tract_core::internal::*;
use tract_data::npz::{NpzReader, NpzWriter};

pub(super) const EXTENSIONS: &[&str] = &["npz", "npy"];

/// Reads the inputs of `model` from an `.npz` or `.npy` file, and converts them to the types that it takes.
pub fn read_npz(path: impl AsRef<Path>, model: &TypedModel) -> TractResult<Sample> {
    read(path.as_ref(), &Interface::new(model, &[])?)
}

pub(super) fn read(path: &Path, interface: &Interface) -> TractResult<Sample> {
    let name = path.display().to_string();
    let file = std::fs::File::open(path).with_context(|| format!("cannot read {name}"))?;
    if has_extension(path, &["npy"]) {
        let len = file.metadata()?.len();
        let array = tract_data::npy::read_npy(BufReader::new(file), len)
            .with_context(|| format!("{name} is not an .npy file"))?;
        return Sample::new(name, &[array.into()], interface);
    }
    let mut arrays = NpzReader::new(BufReader::new(file)).with_context(|| format!("{name} is not an .npz file"))?;
    let keys = arrays.names()?;
    if let Some(key) = keys.iter().find(|key| interface.overridable.contains(key)) {
        bail!("{name} sets {key:?}, an input with a default value, which tract cannot override");
    }
    let mut inputs = Vec::new();
    for input in &interface.inputs {
        let unnamed = (interface.inputs.len() == 1).then_some("arr_0");
        let key = [Some(input.name.as_str()), unnamed]
            .into_iter()
            .flatten()
            .find(|&key| keys.iter().any(|known| known == key));
        let key = key.with_context(|| {
            format!("{name} has no array for input {:?} of {}; it has {keys:?}", input.name, expected(input))
        })?;
        inputs.push(arrays.get(key).with_context(|| format!("{name}: input {:?}", input.name))?.into());
    }
    Sample::new(name, &inputs, interface)
}

/// Runs `model` on an `.npz` file, or on a folder of them, and writes its outputs in the same form.
/// Either all the files are written or none is. Returns their paths.
///
/// `keep` are other files that must not be overwritten, such as the model's.
pub fn run_npz(
    model: &Arc<TypedRunnableModel>,
    input: &Path,
    output: &Path,
    keep: &[PathBuf],
    progress: &dyn Progress,
) -> TractResult<Vec<PathBuf>> {
    let mut files = list(input)?;
    let (folder, names): (&Path, Vec<PathBuf>) = if input.is_dir() {
        files.retain(|file| has_extension(file, EXTENSIONS));
        ensure!(!files.is_empty(), "{} holds no .npz or .npy files", input.display());
        ensure!(
            !output.is_file(),
            "the input is a folder, so the output must be one, but {} is a file",
            output.display()
        );
        let name = |file: &PathBuf| {
            let mut name = file.file_name().unwrap_or_default().to_owned();
            name.push(if has_extension(file, &["npy"]) { ".npz" } else { "" });
            name.into()
        };
        (output, files.iter().map(name).collect())
    } else {
        (folder_of(output), vec![check_target(output, [])?.into()])
    };
    for (file, name) in files.iter().zip(&names).filter(|_| folder.is_dir()) {
        check_target(&folder.join(name), keep.iter().chain([file]).map(PathBuf::as_path))?;
    }
    let (interface, keys) = (Interface::new(model.model(), &[])?, output_names(model.model()));
    let (mut staging, mut state) =
        (Staging::new(if folder.is_dir() { folder } else { folder_of(folder) })?, model.spawn()?);
    progress.stage("running", files.len() as u64);
    for (file, name) in files.iter().zip(&names) {
        let outputs = read(file, &interface)?.run(&mut state)?;
        write(staging.create(name)?, &keys, &outputs)
            .with_context(|| format!("cannot write {}", folder.join(name).display()))?;
        progress.advance(1);
    }
    std::fs::create_dir_all(folder)?;
    staging.commit(folder)
}

/// A note that names the files under `input` that [`run_npz`] does not read, if there are any.
pub fn unused_by_run(input: &Path) -> TractResult<Option<String>> {
    Ok(unused(&files_under(input)?, EXTENSIONS, &|file| is_directly_in(file, input)).filter(|_| input.is_dir()))
}

fn write(file: impl Write + std::io::Seek, keys: &[String], outputs: &[TValue]) -> TractResult<()> {
    let mut arrays = NpzWriter::new(file);
    for (index, (key, tensor)) in keys.iter().zip(outputs).enumerate() {
        // NumPy has no bf16.
        let tensor =
            if tensor.datum_type() == DatumType::BF16 { tensor.cast_to::<f32>()? } else { Cow::Borrowed(&**tensor) };
        if !keys[..index].contains(key) {
            arrays.add(key, &tensor)?;
        }
    }
    Ok(arrays.finish()?.flush()?)
}
