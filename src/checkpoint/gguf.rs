//! GGUF version 3: writing a file's header, and finding the `f32` tensors of one.

use bytes::{Buf, BufMut, Bytes};
use std::collections::{BTreeMap, HashSet};

pub const MAGIC: &[u8] = b"GGUF";
const ALIGNMENT: usize = 32;

/// The codes of the types of metadata values.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The codes of the types of tensors.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 8,
    I8 = 24,
    I32 = 26,
    I64 = 27,
}

pub struct Entry {
    pub name: String,
    /// With the last axis running fastest.
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub len: usize,
}

/// GGML keeps a name in 64 bytes, the last of them a zero.
const MAX_NAME: usize = 63;
const MAX_RANK: usize = 4;

/// `name` or, if it is too long, the tensor's position and as much of its end as fits. The result is not one of `taken`.
pub fn fit_name(name: &str, position: usize, taken: &HashSet<&str>) -> String {
    if name.len() <= MAX_NAME {
        return name.into();
    }
    let shortened = (0..).map(|attempt| {
        let mark = if attempt == 0 { format!("{position}~") } else { format!("{position}.{attempt}~") };
        mark.clone() + &name[name.ceil_char_boundary(name.len() + mark.len() - MAX_NAME)..]
    });
    shortened.into_iter().find(|short| !taken.contains(&**short)).expect("names are finite")
}

/// `shape`, with as many of its first axes merged as the format needs.
pub fn fit_shape(shape: &[usize]) -> Vec<usize> {
    let (merged, rest) = shape.split_at(shape.len().saturating_sub(MAX_RANK - 1));
    (!merged.is_empty()).then(|| merged.iter().product()).into_iter().chain(rest.iter().copied()).collect()
}

/// The zeros that follow the header, and each tensor.
pub fn padding(len: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..len.next_multiple_of(ALIGNMENT) - len]
}

/// All that comes before the tensors' bytes.
pub fn header(metadata: &BTreeMap<String, String>, entries: &[Entry]) -> Vec<u8> {
    let text = |out: &mut Vec<u8>, text: &str| {
        out.put_u64_le(text.len() as u64);
        out.put(text.as_bytes());
    };
    let mut out = MAGIC.to_vec();
    out.put_u32_le(3);
    out.put_u64_le(entries.len() as u64);
    out.put_u64_le(metadata.len() as u64 + 1);
    text(&mut out, "general.quantization_version");
    out.put_u32_le(U32);
    out.put_u32_le(2);
    for (key, value) in metadata {
        text(&mut out, key);
        out.put_u32_le(STRING);
        text(&mut out, value);
    }
    let mut offset = 0;
    for entry in entries {
        let shape = if entry.shape.is_empty() { &[1] } else { &entry.shape[..] };
        text(&mut out, &entry.name);
        out.put_u32_le(shape.len() as u32);
        shape.iter().rev().for_each(|&dim| out.put_u64_le(dim as u64));
        out.put_u32_le(entry.kind as u32);
        out.put_u64_le(offset as u64);
        offset += entry.len.next_multiple_of(ALIGNMENT);
    }
    out.put(padding(out.len()));
    out
}

/// The next `len` bytes.
pub fn take(bytes: &mut Bytes, len: u64) -> Option<Bytes> {
    usize::try_from(len).ok().filter(|&len| len <= bytes.len()).map(|len| bytes.split_to(len))
}

fn text(bytes: &mut Bytes) -> Option<Bytes> {
    let len = bytes.try_get_u64_le().ok()?;
    take(bytes, len)
}

/// Passes over `count` values of a type other than an array, and gives their bytes unless they are strings.
fn values(bytes: &mut Bytes, kind: u32, count: u64) -> Option<Bytes> {
    match *[1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8].get(kind as usize)? {
        0 => (0..count).try_for_each(|_| text(bytes).filter(|_| kind == STRING).map(drop)).map(|()| Bytes::new()),
        size => take(bytes, count.checked_mul(size)?),
    }
}

/// The bytes of each `f32` tensor by name. `None` if the file is damaged.
pub fn float_tensors(file: &Bytes) -> Option<BTreeMap<String, Bytes>> {
    let (mut bytes, mut alignment) = (file.clone(), ALIGNMENT);
    take(&mut bytes, 8)?;
    let (tensors, keys) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
    for _ in 0..keys {
        let (key, kind) = (text(&mut bytes)?, bytes.try_get_u32_le().ok()?);
        let (kind, count) =
            if kind == ARRAY { (bytes.try_get_u32_le().ok()?, bytes.try_get_u64_le().ok()?) } else { (kind, 1) };
        let mut value = values(&mut bytes, kind, count)?;
        if key == "general.alignment" {
            alignment = value.try_get_u32_le().ok()? as usize;
        }
    }
    let mut found = Vec::new();
    for _ in 0..tensors {
        let (name, rank) = (text(&mut bytes)?, bytes.try_get_u32_le().ok()?);
        let len = (0..rank).try_fold(4u64, |len, _| len.checked_mul(bytes.try_get_u64_le().ok()?))?;
        let (kind, offset) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u64_le().ok()?);
        found.extend((kind == Kind::F32 as u32).then(|| (String::from_utf8_lossy(&name).into_owned(), offset, len)));
    }
    let start = (file.len() - bytes.len()).checked_next_multiple_of(alignment)? as u64;
    let data = |(name, offset, len): (String, u64, u64)| {
        let mut rest = file.clone();
        take(&mut rest, start.checked_add(offset)?)?;
        Some((name, take(&mut rest, len)?))
    };
    found.into_iter().map(data).collect()
}
