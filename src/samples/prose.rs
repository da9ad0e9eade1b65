//! Samples from a text file.

use super::{Sample, Samples, shuffle};
use crate::interface::{Interface, Role};
use crate::text::Tokenizer;
use std::path::Path;
use tract_core::internal::*;

/// A model with a cache reads the text in windows of up to 512 tokens. Any other reads it line by line.
pub fn read<'a>(
    path: &Path,
    tokenizer: Tokenizer,
    interface: &'a Interface,
    shuffled: bool,
) -> TractResult<Samples<'a>> {
    let name = path.display().to_string();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {name} as UTF-8 text"))?;
    ensure!(!text.contains('\0'), "{name} is not UTF-8 text");
    let lines: Vec<&str> = text
        .trim_start_matches('\u{feff}')
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect();
    let continuous = interface.inputs.iter().any(|input| matches!(input.role, Role::Past(_)));
    let tokens = interface
        .inputs
        .iter()
        .find(|input| matches!(input.role, Role::Tokens(_)))
        .context("the model takes no tokens")?;
    let fixed = tokens.fact.shape[1].to_usize().ok();
    let window = fixed.unwrap_or_else(|| interface.length_near(if continuous { 512 } else { 128 }));
    let window = window.saturating_sub(tokenizer.frame(&[]).len()).max(1);
    let passages = if continuous || fixed.is_some() {
        vec![lines.join("\n")]
    } else {
        lines.into_iter().map(str::to_owned).collect()
    };
    let mut windows = Vec::new();
    for passage in passages {
        windows.extend(
            tokenizer
                .encode(&passage)?
                .chunks(window)
                .filter(|part| fixed.is_none() || part.len() == window)
                .map(|part| tokenizer.frame(part)),
        );
    }
    ensure!(!windows.is_empty(), "{name} holds too little text for one input");
    if shuffled {
        shuffle(&mut windows);
    }
    Ok(Box::new(
        windows
            .into_iter()
            .map(move |tokens| Ok(Sample { name: name.clone(), inputs: interface.feed_tokens(&tokens, 1, 0)? })),
    ))
}
