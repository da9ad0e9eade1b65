//! Files that say how much each column of a weight matters: flat floats, or a llama.cpp imatrix.

use crate::checkpoint::gguf::{MAGIC, float_tensors, take};
use crate::mapped::Mapped;
use bytes::{Buf, Bytes};
use std::collections::BTreeMap;
use std::path::Path;
use tract_core::internal::*;

/// From an imatrix, the entry called `name`, or its only one.
pub fn read(path: &Path, name: &str, cols: usize) -> TractResult<Vec<f32>> {
    let (file, shown) = (Mapped::open(path)?.bytes(), path.display());
    let entries = if file.starts_with(MAGIC) {
        let tensors = float_tensors(&file).with_context(|| format!("{shown} is a damaged GGUF file"))?.into_iter();
        Some(tensors.filter_map(|(name, sums)| Some((name.strip_suffix(".in_sum2")?.to_owned(), sums))).collect())
    } else {
        older_imatrix(file.clone()).filter(|_| file.len() != 4 * cols)
    };
    let values = match entries.as_ref() {
        None => &file,
        Some(entries) => {
            entries.get(name).or(entries.values().next().filter(|_| entries.len() == 1)).with_context(|| {
                format!(
                    "{shown} has no entry {name:?}; name one of its {} with --importance-entry, such as {:?}",
                    entries.len(),
                    entries.keys().take(3).collect::<Vec<_>>()
                )
            })?
        }
    };
    ensure!(
        values.len() == 4 * cols,
        "{shown} has importance for {} columns, and the weights have {cols}",
        values.len() as f64 / 4.0
    );
    let values: Vec<f32> = values.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
    ensure!(
        values.iter().all(|value| value.is_finite() && *value >= 0.0),
        "{shown} has importance that is negative or not finite"
    );
    Ok(values)
}

/// A count, and then for each entry its name, its number of calls, and its values.
fn older_imatrix(mut bytes: Bytes) -> Option<BTreeMap<String, Bytes>> {
    let number = |bytes: &mut Bytes| bytes.try_get_u32_le().ok().map(u64::from);
    let count = number(&mut bytes).filter(|&count| count > 0)?;
    let entry = |_| {
        let len = number(&mut bytes)?;
        let (name, _calls, len) = (take(&mut bytes, len)?, number(&mut bytes)?, number(&mut bytes)?);
        Some((String::from_utf8(name.into()).ok()?, take(&mut bytes, 4 * len)?))
    };
    (0..count).map(entry).collect()
}
