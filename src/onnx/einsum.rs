//! An `Einsum` of a value and a weight, as one product between moves of axes.

use super::builder::Builder;
use super::proto::{Attribute, Node};

/// Stands for `...` among the letters of a term.
const ELLIPSIS: char = '.';

/// Each list holds the letters of some axes.
#[derive(Clone)]
pub struct Contraction {
    input: Vec<char>,
    weight: Vec<char>,
    output: Vec<char>,
    /// In the input and the output.
    kept: Vec<char>,
    /// In the input and the weight.
    summed: Vec<char>,
    /// In the weight and the output, with their lengths.
    made: Vec<(char, usize)>,
}

impl Contraction {
    /// `None` unless the node's input `slot`, which has this shape, acts as one matrix.
    pub fn new(node: &Node, slot: usize, shape: &[usize]) -> Option<Contraction> {
        let equation = node.text("equation", "").replace(' ', "").replace("...", ".");
        let (operands, result) =
            equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
        let terms: Vec<Vec<char>> = operands.split(',').map(|term| term.chars().collect()).collect();
        let [input, weight] = [terms.get(1 - slot)?.clone(), terms.get(slot)?.clone()];
        let output = result.map(|term| term.chars().collect()).unwrap_or_else(|| {
            // Unstated, it has the ellipsis and then, in order, the letters that occur once.
            let mut once = [&input[..], &weight].concat();
            once.retain(|letter| input.contains(letter) != weight.contains(letter));
            once.sort_unstable();
            once
        });
        let places = [&input, &weight, &output];
        // Each letter joins two terms, and stands once in each.
        let joins = |letter: &char| {
            let counts = places.map(|term| term.iter().filter(|&other| other == letter).count());
            counts.iter().sum::<usize>() == 2
                && !counts.contains(&2)
                && (letter.is_ascii_alphabetic() || (*letter == ELLIPSIS && counts[1] == 0))
        };
        let short = places.iter().all(|term| term.len() <= 53);
        if terms.len() != 2 || weight.len() != shape.len() || !short || !places.into_iter().flatten().all(joins) {
            return None;
        }
        let (summed, kept): (Vec<char>, _) = input.iter().partition(|letter| weight.contains(letter));
        let made: Vec<_> =
            output.iter().filter_map(|&letter| Some((letter, shape[position(&weight, letter)?]))).collect();
        (!summed.is_empty() && !made.is_empty()).then_some(Contraction { input, weight, output, kept, summed, made })
    }

    /// The axes of the weight that its rows run over, and those that its columns do.
    pub fn matrix_axes(&self) -> (Vec<usize>, Vec<usize>) {
        let rows = self.made.iter().filter_map(|&(letter, _)| position(&self.weight, letter));
        (rows.collect(), self.summed.iter().filter_map(|&letter| position(&self.weight, letter)).collect())
    }

    /// The node's result, given the `product` of rows of `cols` values with the weight.
    pub fn build(
        &self,
        builder: &mut Builder,
        x: &str,
        cols: i64,
        product: impl FnOnce(&mut Builder, &str) -> String,
    ) -> String {
        let x = permute(builder, x, &self.input, &[&self.kept[..], &self.summed].concat());
        let x = self.reshape_tail(builder, x, self.summed.len(), &[cols]);
        let y = product(builder, &x);
        let (letters, lengths): (Vec<char>, Vec<i64>) =
            self.made.iter().map(|&(letter, len)| (letter, len as i64)).unzip();
        let y = self.reshape_tail(builder, y, 1, &lengths);
        permute(builder, &y, &[&self.kept[..], &letters].concat(), &self.output)
    }

    /// Gives the `count` axes that follow the kept ones these lengths.
    fn reshape_tail(&self, builder: &mut Builder, x: String, count: usize, lengths: &[i64]) -> String {
        if count == 1 && lengths.len() == 1 {
            return x;
        }
        if !self.kept.contains(&ELLIPSIS) {
            return builder.reshape(&x, &[&vec![0; self.kept.len()], lengths].concat());
        }
        let shape = builder.op("Shape", &[&x]);
        let (head, tail) = (builder.slice(&shape, 0, 0, -(count as i64)), builder.ints(lengths));
        let shape = builder.concat(&[&head, &tail], 0);
        builder.op("Reshape", &[&x, &shape])
    }
}

fn position(term: &[char], letter: char) -> Option<usize> {
    term.iter().position(|&other| other == letter)
}

/// Puts the axes of `x`, which are `from`, in the order `to`.
fn permute(builder: &mut Builder, x: &str, from: &[char], to: &[char]) -> String {
    if from == to {
        x.into()
    } else if from.contains(&ELLIPSIS) {
        let equation = format!("{}->{}", String::from_iter(from), String::from_iter(to)).replace(ELLIPSIS, "...");
        builder.node(
            "",
            "Einsum",
            &[x],
            vec![Attribute { s: Some(equation.into()), ..Attribute::text("equation", "") }],
        )
    } else {
        builder.transpose(x, &to.iter().filter_map(|&letter| Some(position(from, letter)? as i64)).collect::<Vec<_>>())
    }
}
