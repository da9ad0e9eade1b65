//! Images of printed text, in a font of pen strokes whose weight, width and slant vary.

use super::pictures::{colour, photograph};
use super::{TEXT, log_uniform, normal, pick, uniform};
use fastrand::Rng;

/// Each glyph is strokes with spaces between them, and each stroke is points of two digits, x and y. Capitals run
/// from y = 0 down to the baseline at 6, and small letters start at 2.
const GLYPHS: &str = "a:0312324346 441405163645,b:0006 0312324345361605,c:4332120305163645,d:4046 4332120305163645,\
e:04444332120305163645,f:30201116 0232,g:4247381807 4332120305163645,h:0006 0312324346,i:0206 0000,j:121708 1010,\
k:0006 320436,l:0006,m:0206 0312223336 3342526366,n:0206 0312324346,o:123243453616050312,p:0208 0312324345361605,\
q:4248 4332120305163645,r:0206 03122232,s:43321203143445361605,t:11152636 0232,u:0205163645 4246,v:022642,\
w:0216335662,x:0246 4206,y:0226 421808,z:02420646,A:062046 1434,B:06003041423303 3344453606,C:4130100105163645,\
D:00063645413000,E:40000646 0333,F:400006 0333,G:41301001051636454323,H:0006 4046 0343,I:0006,J:3035261605,\
K:0006 400346,L:000646,M:0600356066,N:06004640,O:103041453616050110,P:06003041423303,Q:103041453616050110 2547,\
R:06003041423303 2346,S:413010010213334445361605,T:0040 2026,U:000516364540,V:002640,W:0016315660,X:0046 4006,\
Y:002340 2326,Z:00400646,0:102031352616050110,1:011016,2:01103041420646,3:01103041423323 334445361605,4:36300444,\
5:400002324345361605,6:413010010516364544331304,7:004016,8:13020110304142331304051636454433,\
9:051636454130100102133342,.:0606,-:0424,':0001,?:01103041422324 2626";

/// In the font's units, the height of a line and the width of a space.
const LINE: f32 = 10.0;
const SPACE: f32 = 2.5;
/// An image up to this many pixels high holds one line.
const ONE_LINE: usize = 64;

struct Pen {
    /// Pixels for each of the font's units, across and down.
    scale: [f32; 2],
    slant: f32,
    /// Half the width of a stroke, and the width of its blurred edge, in pixels.
    radius: f32,
    softness: f32,
}

/// Channels-last pixels in [0, 1]: lines of text on paper or on a scene.
pub fn page(rng: &mut Rng, height: usize, width: usize, channels: usize) -> Vec<f32> {
    let (mut ink, mut top) = (vec![0.0f32; height * width], 0.0);
    while top < height as f32 {
        let line = match height {
            ..=ONE_LINE => height as f32 * uniform(rng, 0.5, 1.0),
            _ => log_uniform(rng, 12.0, 44.0),
        };
        let unit = line / LINE;
        let pen = Pen {
            scale: [unit * uniform(rng, 0.75, 1.1), unit],
            slant: if rng.u8(..6) == 0 { 0.2 } else { 0.0 },
            radius: unit * log_uniform(rng, 0.3, 0.6),
            softness: log_uniform(rng, 0.9, 1.8),
        };
        let (lines, pitch) =
            if height <= ONE_LINE { (1, height as f32) } else { (rng.u8(1..6), line * uniform(rng, 1.1, 2.2)) };
        let left = unit + rng.f32().powi(3) * 0.3 * width as f32;
        for _ in 0..lines {
            let offset = unit + rng.f32() * (pitch - line);
            pen.write(words(rng), [left, top + offset], &mut ink, width);
            top += pitch;
        }
    }

    let scene = photograph(rng, height, width, channels, true);
    let (contrast, grain) = (rng.f32().powi(4) * 0.6, rng.f32().powi(3) * 0.04);
    let (tints, inverted) = ([0.04, 0.06].map(|saturation| colour(rng, saturation)), rng.u8(..5) == 0);
    let [light, dark] = [tints[0].map(|value| 0.8 + 0.25 * value), tints[1].map(|value| 0.3 * value * value)];
    let [paper, print] = if inverted { [dark, light] } else { [light, dark] };
    let pixel = |(at, scene): (usize, f32)| {
        let (channel, cover) = (at % channels, ink[at / channels]);
        let ground = paper[channel] + contrast * (scene - paper[channel]);
        (ground + cover * (print[channel] - ground) + grain * normal(rng)).clamp(0.0, 1.0)
    };
    scene.into_iter().enumerate().map(pixel).collect()
}

/// A passage from one of its words on.
fn words(rng: &mut Rng) -> &'static str {
    let line = *pick(rng, &TEXT.lines().filter(|line| line.is_ascii()).collect::<Vec<_>>());
    let starts: Vec<usize> = [0].into_iter().chain(line.match_indices(' ').map(|(at, _)| at + 1)).collect();
    &line[*pick(rng, &starts[..starts.len().div_ceil(2)])..]
}

impl Pen {
    /// `ink` has rows of `width` pixels, each of which is the share that is covered.
    fn write(&self, text: &str, [mut left, top]: [f32; 2], ink: &mut [f32], width: usize) {
        for letter in text.chars() {
            let strokes = GLYPHS.split(',').find_map(|glyph| glyph.strip_prefix(letter)?.strip_prefix(':'));
            let mut advance = if strokes.is_some() { 0.0 } else { SPACE - 1.5 };
            for stroke in strokes.into_iter().flat_map(|strokes| strokes.split(' ')) {
                let mut points = Vec::new();
                for point in stroke.as_bytes().chunks(2) {
                    let [x, y] = [point[0], point[1]].map(|digit| f32::from(digit - b'0'));
                    advance = x.max(advance);
                    points.push([left + (x + self.slant * (6.0 - y)) * self.scale[0], top + y * self.scale[1]]);
                }
                points.windows(2).for_each(|ends| self.segment(ends[0], ends[1], ink, width));
            }
            left += (advance + 1.0) * self.scale[0] + 2.0 * self.radius;
            if left > width as f32 {
                break;
            }
        }
    }

    fn segment(&self, from: [f32; 2], to: [f32; 2], ink: &mut [f32], width: usize) {
        let (reach, along) = (self.radius + self.softness, [to[0] - from[0], to[1] - from[1]]);
        let span = |axis: usize, len: usize| {
            (from[axis].min(to[axis]) - reach) as usize..len.min((from[axis].max(to[axis]) + reach) as usize + 1)
        };
        let squared_length = (along[0] * along[0] + along[1] * along[1]).max(1e-6);
        for y in span(1, ink.len() / width) {
            for x in span(0, width) {
                let (dx, dy) = (x as f32 - from[0], y as f32 - from[1]);
                let part = ((dx * along[0] + dy * along[1]) / squared_length).clamp(0.0, 1.0);
                let distance = (dx - part * along[0]).hypot(dy - part * along[1]);
                let cover = &mut ink[y * width + x];
                *cover = cover.max((0.5 + (self.radius - distance) / self.softness).min(1.0));
            }
        }
    }
}
