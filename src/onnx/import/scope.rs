//! The values that a node can see.

use crate::passes::Value;
use tract_core::internal::*;

#[derive(Clone)]
pub enum Item {
    Tensor(Value),
    /// A constant whose elements have four bits in the file, and eight here.
    Nibbles(Arc<Tensor>),
    /// Symbolic lengths that the graph has cast to 32 bits.
    Lengths32(Arc<Tensor>),
    /// Its length is known when the graph is typed, so no run ever holds a sequence.
    Sequence(Arc<Vec<Item>>),
    Optional(Option<Box<Item>>),
}

impl From<Value> for Item {
    fn from(value: Value) -> Item {
        Item::Tensor(value)
    }
}

impl From<OutletId> for Item {
    fn from(outlet: OutletId) -> Item {
        Value::Wire(outlet).into()
    }
}

impl From<Tensor> for Item {
    fn from(tensor: Tensor) -> Item {
        Value::Constant(tensor.into()).into()
    }
}

impl Item {
    /// The same item, with each wire in it replaced.
    pub fn rewired(&self, replace: &mut dyn FnMut(OutletId) -> TractResult<OutletId>) -> TractResult<Item> {
        Ok(match self {
            &Item::Tensor(Value::Wire(outlet)) => replace(outlet)?.into(),
            Item::Sequence(items) => {
                Item::Sequence(items.iter().map(|item| item.rewired(replace)).collect::<TractResult<Vec<_>>>()?.into())
            }
            Item::Optional(Some(item)) => Item::Optional(Some(item.rewired(replace)?.into())),
            _ => self.clone(),
        })
    }

    /// The value of a constant with one element.
    pub fn scalar<T: Datum + Copy>(&self) -> Option<T> {
        match self {
            Item::Tensor(Value::Constant(tensor)) if tensor.len() == 1 => tensor.cast_to_scalar().ok(),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Scope(HashMap<String, Item>);

impl Scope {
    pub fn set(&mut self, name: &str, item: impl Into<Item>) {
        self.0.insert(name.to_owned(), item.into());
    }

    pub fn get(&self, name: &str) -> TractResult<Item> {
        self.0.get(name).cloned().with_context(|| format!("nothing produces {name:?}"))
    }

    /// Nothing, for the empty name of an input that is left out.
    pub fn optional(&self, name: &str) -> TractResult<Option<Item>> {
        (!name.is_empty()).then(|| self.get(name)).transpose()
    }

    /// The part of it that has these names.
    pub fn part(&self, names: &[&str]) -> TractResult<Scope> {
        names.iter().map(|&name| Ok((name.to_owned(), self.get(name)?))).collect::<TractResult<_>>().map(Scope)
    }
}
