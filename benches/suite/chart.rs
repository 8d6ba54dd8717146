//! The bar chart in `docs/performance.md`.

const LEFT: f64 = 130.0;
const WIDTH: f64 = 520.0;
const TOP: f64 = 50.0;
const ROW: f64 = 36.0;
const SERIES: [(&str, &str); 2] = [("archive", "#1f6feb"), ("restore", "#d97706")];

/// For each case, how many times as fast as the peer archive and restore were.
pub fn draw(ratios: &[(String, [f64; 2])]) -> String {
    let most = ratios
        .iter()
        .flat_map(|(_, pair)| *pair)
        .fold(3.0, f64::max)
        .ceil();
    let x = |ratio: f64| LEFT + WIDTH * ratio / most;
    let bottom = TOP + ROW * ratios.len() as f64;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{}" font-family="sans-serif" font-size="12">"#,
            bottom + 30.0
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(
            r#"<text x="{LEFT}" y="20" font-size="14">Times as fast as couchbackup and couchrestore</text>"#
        ),
    ];
    for tick in 1..=most as u32 {
        let (x, colour) = (x(tick.into()), if tick == 1 { "#444" } else { "#ddd" });
        lines.push(format!(
            r#"<path d="M{x:.0} {TOP}V{bottom}" stroke="{colour}"/>"#
        ));
        lines.push(format!(
            r#"<text x="{x:.0}" y="{}" text-anchor="middle">{tick}×</text>"#,
            bottom + 16.0
        ));
    }
    for (at, (name, colour)) in SERIES.into_iter().enumerate() {
        lines.push(format!(
            r#"<text x="{}" y="40" fill="{colour}">■ {name}</text>"#,
            LEFT + 80.0 * at as f64
        ));
    }
    for (row, (name, pair)) in ratios.iter().enumerate() {
        let top = TOP + ROW * row as f64 + 4.0;
        lines.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{name}</text>"#,
            LEFT - 8.0,
            top + 18.0
        ));
        for (at, (ratio, (_, colour))) in pair.iter().zip(SERIES).enumerate() {
            let (y, end) = (top + 14.0 * at as f64, x(*ratio));
            lines.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{:.0}" height="13" fill="{colour}"/>"#,
                end - LEFT
            ));
            lines.push(format!(
                r#"<text x="{:.0}" y="{}">{ratio:.1}</text>"#,
                end + 4.0,
                y + 11.0
            ));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
