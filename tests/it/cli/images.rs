//! Images and their configuration, against the image processors of `transformers`.

use crate::graph::{Graph, int};
use crate::{Folder, error, values};
use serde_json::{Value, json};
use tract_quant::prelude::*;
use tract_quant::samples::{Source, first};

const PICTURE: &str = "tests/data/picture.png";

/// What a convolution over an input like `example` is fed from the images in `folder`.
fn prepared(folder: &Folder, config: &Value, example: Tensor) -> TractResult<TValue> {
    let (mut g, elsewhere, is_bytes) = (Graph::new(1), Folder::new(), example.datum_type() == DatumType::U8);
    let x = g.feed(example.cast_to::<f32>()?.into_owned(), &[]);
    let x = g.node("Cast", &[&x], vec![int("to", 1)]);
    let y = g.with_weight("Conv", &x, &[4, 3, 3, 3]);
    if is_bytes {
        let kind = g.proto.input[0].r#type.as_mut().and_then(|kind| kind.value.as_mut());
        let tract_quant::tract_onnx::pb::type_proto::Value::TensorType(tensor) = kind.unwrap();
        tensor.elem_type = 2;
    }
    folder.write("preprocessor_config.json", config.to_string());
    let model = tract_quant::load(elsewhere.write("m.onnx", g.output(&y).bytes()))?;
    Ok(first(model.model(), &Source { path: Some(folder.path("").into()), ..Source::default() })?.inputs.remove(0))
}

fn with_picture() -> Folder {
    let folder = Folder::new();
    folder.write("a.png", std::fs::read(PICTURE).unwrap());
    folder
}

fn floats(shape: &[usize]) -> Tensor {
    Tensor::zero::<f32>(shape).unwrap()
}

#[test]
fn configurations_mean_what_they_do_in_transformers() {
    let cases: Vec<Value> =
        serde_json::from_slice(&std::fs::read("tests/data/image_processors.json").unwrap()).unwrap();
    for case in cases {
        let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
        let expected: Vec<f32> = serde_json::from_value(case["values"].clone()).unwrap();
        for config in [case["config"].clone(), json!({"image_processor": case["config"]})] {
            let found = values(&prepared(&with_picture(), &config, floats(&shape)).unwrap());
            let found: Vec<f32> = found.into_iter().step_by(case["step"].as_u64().unwrap() as usize).collect();
            let error = error(&[tensor1(&expected).into()], &[tensor1(&found).into()]);
            assert!(error < 0.01, "{error} for {config}");
        }
    }
}

#[test]
fn one_mean_serves_every_channel() {
    let [one, three] = [json!([0.5]), json!([0.5, 0.5, 0.5])].map(|all| {
        prepared(&with_picture(), &json!({"size": 16, "image_mean": all, "image_std": all}), floats(&[1, 3, 16, 16]))
    });
    assert_eq!(one.unwrap(), three.unwrap());
}

#[test]
fn every_format_gives_an_input_of_bytes_its_own_pixels() {
    let picture = image::open(PICTURE).unwrap().into_rgb8();
    let expected = Tensor::from_shape(&[1, 60, 90, 3], picture.as_raw()).unwrap().move_axis(3, 1).unwrap();
    for name in ["a.png", "a.bmp", "a.webp"] {
        let (folder, config) = (Folder::new(), json!({"size": [60, 90], "image_mean": 0.5, "image_std": 0.5}));
        picture.save(folder.path(name)).unwrap();
        assert_eq!(*prepared(&folder, &config, expected.clone()).unwrap(), expected);
    }
}

#[test]
fn a_configuration_that_is_not_understood_is_named() {
    for (config, cause) in [
        (json!({"sampling_rate": 16000, "do_normalize": true}), "none of the keys"),
        (json!({"size": {"rows": 3}}), "\"size\""),
        (json!({"size": 16, "image_mean": [0.5, 0.5], "image_std": 1}), "\"image_mean\""),
        (json!({"size": 16, "image_mean": 0, "image_std": 0}), "\"image_std\""),
        (json!({"size": 16, "do_normalize": true}), "lacks image_mean"),
        (json!({"size": 16, "do_image_splitting": true}), "\"do_image_splitting\""),
    ] {
        let message = format!("{:#}", prepared(&with_picture(), &config, floats(&[1, 3, 16, 16])).unwrap_err());
        assert!(message.contains("preprocessor_config.json") && message.contains(cause), "{message}");
    }
}
