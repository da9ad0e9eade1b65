//! What generated inputs are taken to be, going by the graph.

use crate::graph::{Graph, int};
use crate::values;
use tract_quant::prelude::*;
use tract_quant::samples::{InputRole, Source, first};

const LENGTH: usize = 12;

fn generated_with(g: &Graph, source: &Source) -> TractResult<Vec<Vec<f32>>> {
    let model = tract_quant::load_bytes(g.bytes())?;
    Ok(first(model.model(), source)?.inputs.iter().map(|input| values(input)).collect())
}

fn generated(g: &Graph) -> Vec<Vec<f32>> {
    generated_with(g, &Source::default()).unwrap()
}

fn counting() -> Vec<f32> {
    (0..LENGTH).map(|position| position as f32).collect()
}

fn is_text(values: &[f32]) -> bool {
    values != counting() && values.iter().any(|&token| token != values[0])
}

fn integers(g: &mut Graph) -> String {
    g.feed(Tensor::zero::<i64>(&[1, LENGTH]).unwrap(), &[])
}

fn looked_up(g: &mut Graph, indices: &str, rows: usize) -> String {
    let table = g.weight(&[rows, 32]);
    g.op("Gather", &[&table, indices])
}

/// Each input indexes a table with these rows, and the results are summed.
fn tables(rows: &[usize]) -> (Graph, String) {
    let mut g = Graph::new(1);
    let inputs: Vec<String> = rows.iter().map(|_| integers(&mut g)).collect();
    let found: Vec<String> = inputs.iter().zip(rows).map(|(input, &rows)| looked_up(&mut g, input, rows)).collect();
    let sum = found.into_iter().reduce(|a, b| g.op("Add", &[&a, &b])).unwrap();
    (g, sum)
}

#[test]
fn a_table_of_positions_may_be_longer_than_the_vocabulary_or_very_short() {
    for rows in [[50, 2048], [50, 16], [2048, 50]] {
        let (mut g, sum) = tables(&rows);
        let inputs = generated(g.output(&sum));
        assert!(is_text(&inputs[0]) && inputs[1] == counting(), "{rows:?}: {inputs:?}");
    }
}

#[test]
fn token_types_are_zeros_where_something_else_gives_positions() {
    for rows in [&[50, 2][..], &[50, 16, 512]] {
        let (mut g, sum) = tables(rows);
        assert_eq!(generated(g.output(&sum))[1], [0.0; LENGTH], "{rows:?}");
    }
    let (mut g, sum) = tables(&[50, 16]);
    let placed = g.with_weight("Add", &sum, &[1, LENGTH, 32]);
    assert_eq!(generated(g.output(&placed))[1], [0.0; LENGTH]);
}

#[test]
fn tokens_need_not_come_first() {
    // The output scores the second table's rows.
    let (mut g, sum) = tables(&[300, 50]);
    let scores = g.with_weight("MatMul", &sum, &[32, 50]);
    let inputs = generated(g.output(&scores));
    assert!(inputs[0] == counting() && is_text(&inputs[1]));

    // The first table turns a projection, as rotary embeddings do.
    let mut g = Graph::new(1);
    let [positions, tokens] = [(); 2].map(|()| integers(&mut g));
    let (cosines, words) = (looked_up(&mut g, &positions, 300), looked_up(&mut g, &tokens, 50));
    let queries = g.with_weight("MatMul", &words, &[32, 32]);
    let turned = g.op("Mul", &[&queries, &cosines]);
    let inputs = generated(g.output(&turned));
    assert!(inputs[0] == counting() && is_text(&inputs[1]));
}

#[test]
fn a_mask_that_is_summed_into_angles_is_still_a_mask() {
    for summed in [false, true] {
        let (mut g, words) = tables(&[50]);
        let second = integers(&mut g);
        let mut x = g.node("Cast", &[&second], vec![int("to", 1)]);
        if summed {
            x = g.with("CumSum", &x, tensor0(1i64));
        }
        let column = g.with("Unsqueeze", &x, tensor1(&[2i64]));
        let angles = g.with_weight("Mul", &column, &[32]);
        let waves = g.op("Cos", &[&angles]);
        let y = g.op("Add", &[&words, &waves]);
        assert_eq!(generated(g.output(&y))[1], if summed { vec![1.0; LENGTH] } else { counting() });
    }
}

#[test]
fn lengths_and_settings_go_with_the_tokens() {
    let (mut g, words) = tables(&[50]);
    let (lengths, speed) = (g.feed(tensor1(&[0i64]), &[]), g.input(&[1], &[]));
    let lengths = g.node("Cast", &[&lengths], vec![int("to", 1)]);
    let mean = g.op("Div", &[&words, &lengths]);
    let y = g.op("Mul", &[&mean, &speed]);
    assert_eq!(generated(g.output(&y))[1..], [[LENGTH as f32], [1.0]]);
}

#[test]
fn an_image_with_no_fixed_axis_gets_its_channels_where_the_graph_takes_them() {
    for (order, expected) in [([0, 1, 2, 3], [1, 3, 224, 224]), ([0, 3, 1, 2], [1, 224, 224, 3])] {
        let mut g = Graph::new(1);
        let x = g.input(&[1, 3, 3, 3], &["n", "a", "b", "c"]);
        let planes = g.transpose(&x, &order);
        let centred = g.with_weight("Sub", &planes, &[3, 1, 1]);
        let y = g.with_weight("Conv", &centred, &[8, 3, 3, 3]);
        let model = tract_quant::load_bytes(g.output(&y).bytes()).unwrap();
        assert_eq!(first(model.model(), &Source::default()).unwrap().inputs[0].shape(), expected);
    }
}

#[test]
fn the_user_has_the_last_word() {
    let (mut g, sum) = tables(&[50, 2048]);
    let roles = |name: &str, role| Source { roles: vec![(name.into(), role)], ..Source::default() };
    let inputs = generated_with(g.output(&sum), &roles("x1", InputRole::Tokens)).unwrap();
    assert!(inputs[0] == counting() && is_text(&inputs[1]));
    let refusal = |source| format!("{:#}", generated_with(&g, &source).unwrap_err());
    assert!(refusal(roles("x9", InputRole::Mask)).contains("no input named \"x9\""));
    assert!(refusal(roles("x0", InputRole::Image)).contains("does not fit the role"));

    let mut g = Graph::new(1);
    let (x, gain) = (g.input(&[1, 3, 32, 32], &[]), g.input(&[1], &[]));
    let y = g.op("Mul", &[&x, &gain]);
    let ranges = vec![("x0".into(), [100.0, 300.0]), ("x1".into(), [7.0, 7.0])];
    let inputs = generated_with(g.output(&y), &Source { ranges, ..Source::default() }).unwrap();
    assert!(
        inputs[0].iter().all(|pixel| (100.0..=300.0).contains(pixel)) && inputs[0].iter().any(|&pixel| pixel > 150.0)
    );
    assert_eq!(inputs[1], [7.0]);
}
