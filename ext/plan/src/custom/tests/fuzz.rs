//! No file may make a reader panic, and whatever loads must compile to a plan that the engine's verifier accepts, which
//! checks every index.

use super::author::{Author, Dice};
use super::*;
use serde_json::{Value, json};

/// An all-reduce in MSCCL++'s format with packets, a group, a pipeline, a semaphore, a barrier and both types of channel.
fn foreign() -> Value {
    let gpu = |me: usize| {
        let (local, remote) = (
            |kind, index| json!({"type": kind, "index": index, "size": 1}),
            |id, index| json!({"buffer_id": id, "index": index, "size": 1}),
        );
        let (channel, peer) = (|name, way| json!({"name": name, "channel_type": way, "channel_ids": [0]}), 1 - me);
        let block = |id: usize, own: Value| {
            let group = json!({"tb_id": id, "tbg_size": 2});
            let shared = json!([
                {"name": "ppkt", "channel_type": "memory", "src_buff": [local("i", 0)], "dst_buff": [remote(0, 0)], "tbg_info": group},
                {"name": "repkt", "src_buff": [local("i", 0), local("s", 0)], "dst_buff": [local("o", 0)], "tbg_info": group},
                {"name": "barrier", "barrier_id": 0, "num_threadblocks": 2},
                {"name": "pipeline", "iter_context": {"unit_size": 4096, "num_chunks": 1}, "ops": own}]);
            json!({"id": id, "ops": shared,
                "channels": [{"channel_type": "memory", "channel_ids": [0]}, {"channel_type": "port", "channel_ids": [0]}],
                "remote_buffer_refs": [{"access_channel_type": "memory", "remote_buffer_ids": [0]}, {"access_channel_type": "port", "remote_buffer_ids": [0]}]})
        };
        let sender = json!([
            {"name": "pws", "channel_type": "port", "channel_ids": [0], "src_buff": [local("i", 1)], "dst_buff": [remote(0, 1)]},
            {"name": "sem_release", "semaphore_ids": [0]}]);
        let receiver = json!([{"name": "sem_acquire", "semaphore_ids": [0]}, channel("wait", "port"),
            {"name": "re", "src_buff": [local("i", 1), local("s", 1)], "dst_buff": [local("o", 1)]},
            channel("signal", "memory"), channel("wait", "memory")]);
        json!({"id": me, "input_chunks": 2, "output_chunks": 2, "scratch_chunks": 2, "semaphores": [{"init_value": 0}],
            "channels": [{"channel_type": "memory", "connected_to": [peer]}, {"channel_type": "port", "connected_to": [peer]}],
            "remote_buffers": [{"rank": peer, "type": "s"}], "threadblocks": [block(0, sender), block(1, receiver)]})
    };
    json!({"name": "mixed", "collective": "allreduce", "inplace": false, "gpus": [gpu(0), gpu(1)]})
}

/// An all-reduce in MSCCL++'s format with every op of switch channels. Each rank folds three chunks, and shares one as packets.
fn switched() -> Value {
    let gpu = |me: usize| {
        let local = |kind, index| json!({"type": kind, "index": index, "size": 1});
        let all = |channel, index| json!({"switch_channel_id": channel, "index": index, "size": 1});
        let op = |name, source: Value, target: Value| json!({"name": name, "src_buff": [source], "dst_buff": [target]});
        let load = |index, target: Value| json!({"name": "glre", "channel_ids": [0], "buffer_offset": index, "size": 1, "dst_chunk": target});
        let [signal, wait] =
            ["signal", "wait"].map(|name| json!({"name": name, "channel_type": "memory", "channel_ids": [0]}));
        let switch =
            |buffer| json!({"channel_type": "switch", "buffer_type": buffer, "rank_groups": [{"ranks": [0, 1]}]});
        let ops = json!([
            signal,
            wait,
            op("glres", all(0, me), all(0, me)),
            load(2 + me, local("s", 2)),
            op("gstore", local("s", 2), all(0, 2 + me)),
            load(4 + me, local("i", 4 + me)),
            op("cpkt", local("i", 4 + me), local("s", me)),
            op("gstorepkt", local("s", me), all(1, me)),
            op("upkt", local("s", 1 - me), local("i", 5 - me)),
            signal,
            wait
        ]);
        json!({"id": me, "input_chunks": 6, "output_chunks": 6, "scratch_chunks": 3,
            "channels": [{"channel_type": "memory", "connected_to": [1 - me]}, switch("i"), switch("s")],
            "threadblocks": [{"id": 0, "ops": ops,
                "channels": [{"channel_type": "memory", "channel_ids": [0]}, {"channel_type": "switch", "channel_ids": [0, 1]}]}]})
    };
    json!({"collective": "allreduce", "inplace": true, "gpus": [gpu(0), gpu(1)]})
}

fn pointers(value: &Value, path: String, all: &mut Vec<String>) {
    match value {
        Value::Array(list) => {
            list.iter().enumerate().for_each(|(at, item)| pointers(item, format!("{path}/{at}"), all))
        }
        Value::Object(map) => map.iter().for_each(|(key, item)| pointers(item, format!("{path}/{key}"), all)),
        _ => {}
    }
    all.push(path);
}

fn damage(file: &mut Value, dice: &mut Dice) {
    let mut all = vec![];
    pointers(file, String::new(), &mut all);
    let other = file.pointer(&all[dice.below(all.len())]).cloned().unwrap();
    let numbers = [0, 1, 2, 3, 5, 63, 64, 65, 4096, 65_536, 1 << 31, u32::MAX.into(), 1 << 32, u64::MAX];
    match (file.pointer_mut(&all[dice.below(all.len())]).unwrap(), dice.below(8)) {
        (value, 0) => *value = other,
        (value, 1) => {
            *value = json!([null, -1, 0.5, "", [], {}, "scratch", "s", "o", "put", "pipeline", "end"])[dice.below(12)]
                .clone()
        }
        (Value::Array(list), choice) if !list.is_empty() => {
            let (one, another) = (dice.below(list.len()), dice.below(list.len()));
            match choice % 3 {
                0 => drop(list.remove(one)),
                1 => list.insert(another, list[one].clone()),
                _ => list.swap(one, another),
            }
        }
        (Value::Object(map), _) if !map.is_empty() => {
            drop(map.remove(&map.keys().nth(dice.below(map.len())).cloned().unwrap()))
        }
        (Value::Bool(flag), _) => *flag = !*flag,
        (value, _) => *value = numbers[dice.below(numbers.len())].into(),
    }
}

/// Returns whether it has loaded.
fn load(text: &[u8]) -> bool {
    let custom = match Custom::read(text, "fuzzed", None) {
        Ok(custom) => custom,
        Err(Error::Plan(message)) if message.len() < 4000 => return false,
        Err(error) => panic!("{error:?}"),
    };
    let collective = Collective::named(&custom.header().collective, 0).unwrap();
    verify(&custom.compile(collective, true, None), &|_, _| true).unwrap();
    custom.timeline().unwrap();
    true
}

#[test]
fn damaged_values_are_refused_or_safe() {
    let (dice, foreign) = (&mut Dice(7), foreign());
    let converted = Custom::read(foreign.to_string().as_bytes(), "foreign", None).unwrap().to_json();
    let switched = switched();
    assert!(load(switched.to_string().as_bytes()));
    let mut loaded = 0;
    for round in 0..16_000 {
        let mut file = match round % 4 {
            0 => foreign.clone(),
            1 => serde_json::from_str(&converted).unwrap(),
            2 => switched.clone(),
            _ => serde_json::from_str(&Custom::prove(Author::write(dice)).unwrap().to_json()).unwrap(),
        };
        (0..=dice.below(2)).for_each(|_| damage(&mut file, dice));
        loaded += usize::from(load(file.to_string().as_bytes()));
    }
    assert!((100..8000).contains(&loaded), "{loaded}");
}

#[test]
fn truncated_and_garbled_text_is_refused_or_safe() {
    let dice = &mut Dice(11);
    for text in [foreign().to_string(), CHAIN.into()].map(String::into_bytes) {
        assert!(load(&text) && (0..text.len()).all(|end| !load(&text[..end])));
        for _ in 0..3000 {
            let (mut garbled, at) = (text.clone(), dice.below(text.len()));
            garbled[at] = [dice.below(256) as u8, text[dice.below(text.len())]][dice.below(2)];
            load(&garbled);
        }
    }
    assert!(!load(format!("{{\"gpus\": {}", "[".repeat(1 << 20)).as_bytes()));
}
