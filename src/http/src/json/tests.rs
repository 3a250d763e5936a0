use mq_model::{PublishBuilder, StreamConfig, Timestamp};

use super::*;

const BATCH: &str = r#"{"records": [{"payload": {"a": [1.10, "\"]"]}, "headers": {"h": "\u00e9"}, "key": "k"},
    {"payload_base64": "AAEC", "deliver_at": "1970-01-01T00:00:01Z"}, {"payload": "\n", "message_id": "m"}],
    "durability_mode": "QUORUM", "producer": {"id": "p", "sequence": 1}}"#;

fn is_accepted(body: &[u8]) -> bool {
    let Ok(batch) = parse_body::<BatchIn<'_>>(body) else { return false };
    let (config, mut scratch) = (StreamConfig::default(), Scratch::default());
    let mut builder = PublishBuilder::new(&config, Timestamp(0), None, 0, body.len()).unwrap();
    batch
        .records
        .iter()
        .all(|record| record.decode(&mut scratch).and_then(|it| builder.push(&it)).is_ok())
}

#[test]
fn a_mangled_batch_is_accepted_only_if_it_is_still_json() {
    assert!(is_accepted(BATCH.as_bytes()));
    let pieces = [
        "\"",
        "\\",
        "{",
        "[",
        "]",
        "}",
        ",",
        ":",
        "null",
        "\\ud800",
        "é",
        "`, expected ",
        "-1",
        "1e999",
    ];
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut body = BATCH.as_bytes().to_vec();
        for _ in 0..rng.u8(1..3) {
            let start = rng.usize(..body.len());
            let end = body.len().min(start + rng.usize(..6));
            body.splice(start..end, pieces[rng.usize(..pieces.len())].bytes());
        }
        if is_accepted(&body) {
            assert!(
                serde_json::from_slice::<mq_api::BatchRequest>(&body).is_ok()
                    || body.windows(4).any(|it| it == b"null"),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn every_string_is_written_as_serde_would_read_it() {
    for code in (0..0x200).filter_map(char::from_u32) {
        let text = format!("a{code}b");
        let mut writer = JsonWriter::with_capacity(0);
        writer.string(text.as_bytes());
        assert_eq!(serde_json::from_slice::<String>(&writer.bytes).unwrap(), text);
    }
}

#[test]
fn a_random_filter_is_refused_or_matches_a_type_made_from_it() {
    let (pieces, mut taken) = (["a", ".", ".", "*", ">", "é", "\\", "\"", "\\u0000"], 0);
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text: String = (0..rng.u8(..7)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let Ok(Some(filter)) = super::parse_filter(Some(&format!(r#"{{"type": "{text}"}}"#)))
        else {
            continue;
        };
        let made = filter
            .record_type
            .as_ref()
            .unwrap()
            .as_str()
            .replace('*', "one")
            .replace('>', "and.more");
        let matches = |text| {
            filter.matches(&mq_model::format::Record {
                record_type: Some(text),
                ..Default::default()
            })
        };
        assert!(
            matches(&made) && (text.ends_with('>') || !matches("x.x.x.x.x.x.x.x")),
            "seed {seed}"
        );
        taken += 1;
    }
    assert!(taken > 1000);
}
