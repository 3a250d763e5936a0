use std::collections::BTreeMap;

use super::*;

/// A consumer as KIP-848 describes it.
#[derive(Default)]
struct Client {
    epoch: i32,
    owned: TopicPartitions,
    topics: Vec<u64>,
}

struct Play {
    group: Coordinator,
    clients: BTreeMap<String, Client>,
    partitions: [u32; 3],
    assignor: Assignor,
}

impl Play {
    fn call(&mut self, call: Call) -> CallResult {
        let mut out = Answers::new();
        self.group.handle(0, 0, call, &mut out);
        out.remove(0).1
    }

    fn beat(&mut self, id: &str, is_answer_lost: bool) {
        let client = &self.clients[id];
        let stream = |it: &u64| {
            (
                (*it, 0),
                (Name::new("stream", &it.to_string()).unwrap(), self.partitions[*it as usize]),
            )
        };
        let beat = Beat {
            who: Identity { member: id.to_owned(), instance: None },
            epoch: client.epoch,
            is_share: false,
            client: Default::default(),
            interests: Interests { assignor: Some(self.assignor), ..Interests::default() },
            streams: client.topics.iter().map(stream).collect(),
            owned: Some(client.owned.clone()),
        };
        let answer = self.call(Call::Beat(Box::new(beat)));
        let client = self.clients.get_mut(id).unwrap();
        match answer {
            _ if client.epoch < 0 => drop(self.clients.remove(id)),
            _ if is_answer_lost => {}
            Ok(CallReply::Assigned(Assigned { epoch, partitions, .. })) => {
                client.epoch = epoch;
                client.owned = partitions.unwrap_or(client.owned.clone());
            }
            _ => (client.epoch, client.owned) = Default::default(),
        }
    }

    fn owned(&self) -> Vec<(TopicId, u32)> {
        let mut all = Vec::from_iter(self.clients.values().flat_map(|it| it.owned.iter().copied()));
        all.sort_unstable();
        all
    }
}

#[test]
fn no_partition_has_two_owners_and_all_have_one_once_the_group_is_left_alone() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let assignor = [Assignor::Uniform, Assignor::Range][rng.usize(..2)];
        let (group, clients) = Default::default();
        let (mut play, mut saved) =
            (Play { group, clients, partitions: [1, 4, 7], assignor }, None);
        let are_alike = rng.bool();
        for _ in 0..200 {
            let id = rng.u8(..5).to_string();
            let topics = Vec::from_iter((0..3).filter(|_| are_alike || rng.bool()));
            let client = play
                .clients
                .entry(id.clone())
                .or_insert(Client { topics: topics.clone(), ..Client::default() });
            match rng.u8(..30) {
                0 | 1 => (client.epoch, client.owned) = (-1, TopicPartitions::new()),
                2 => client.topics = topics,
                3 => play.partitions[rng.usize(..3)] += 1,
                4 => {
                    play.group =
                        saved.as_deref().map(|it| Coordinator::restore(it, 0)).unwrap_or_default()
                }
                _ => {}
            }
            play.beat(&id, rng.u8(..8) == 0);
            if play.group.take_changed() {
                saved = play.group.save();
            }
            assert!(play.owned().windows(2).all(|it| it[0] != it[1]), "seed {seed}");
        }

        let ids = Vec::from_iter(play.clients.keys().cloned());
        ids.iter().cycle().take(6 * ids.len()).for_each(|id| play.beat(id, false));
        let wanted =
            (0..3).filter(|topic| play.clients.values().any(|it| it.topics.contains(topic)));
        let all = wanted
            .flat_map(|topic| (0..play.partitions[topic as usize]).map(move |it| ((topic, 0), it)));
        assert_eq!(play.owned(), Vec::from_iter(all), "seed {seed}");
        let counts = Vec::from_iter(play.clients.values().map(|it| it.owned.len()));
        let spread = counts.iter().max().unwrap_or(&0) - counts.iter().min().unwrap_or(&0);
        assert!(
            !are_alike || spread <= if assignor == Assignor::Uniform { 1 } else { 3 },
            "seed {seed}"
        );
        for id in ids {
            let epoch = play.clients[&id].epoch;
            let commit = Call::MayCommit(Identity { member: id, instance: None }, epoch);
            assert!(play.call(commit).is_ok(), "seed {seed}");
        }
    }
}
