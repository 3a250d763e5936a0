//! The results as an SVG of bars, with a scale for each load.

const WIDTH: f64 = 420.0;
const LINE: usize = 20;

pub struct Bar {
    pub name: &'static str,
    pub value: f64,
    pub label: String,
}

pub fn draw(panels: &[(String, Vec<Bar>)]) -> String {
    let (mut shapes, mut y) = (String::new(), 4);
    for (title, bars) in panels {
        y += LINE + 6;
        shapes += &format!("<text x='12' y='{y}' font-weight='bold'>{title}</text>\n");
        let longest = bars.iter().map(|it| it.value).fold(0.0, f64::max);
        for Bar { name, value, label } in bars {
            y += LINE;
            let (width, colour) = (
                WIDTH * value / longest,
                if name.starts_with("mq") { "#2563eb" } else { "#9ca3af" },
            );
            shapes += &format!(
                "<text x='160' y='{y}' text-anchor='end'>{name}</text><rect x='168' y='{}' width='{width:.0}' height='15' fill='{colour}'/><text x='{:.0}' y='{y}'>{label}</text>\n",
                y - 12,
                174.0 + width
            );
        }
    }
    let start = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='{}' font-family='sans-serif' font-size='13'>",
        y + LINE
    );
    format!("{start}\n<rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n")
}
