//! Processor time and memory, as the kernel counts them.

use std::fs;

use kimg_tests::node::Node;

/// Linux's, in every program's view.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Usage {
    ticks: f64,
    kib: f64,
}

fn number_after(label: &str, text: &str) -> f64 {
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn sum_of(fields: &[usize], line: &str) -> f64 {
    let words = Vec::from_iter(line.split_whitespace());
    fields.iter().map(|&at| words[at].parse::<f64>().unwrap()).sum()
}

impl Usage {
    pub fn of_machine() -> Self {
        let [stat, memory] =
            ["/proc/stat", "/proc/meminfo"].map(|it| fs::read_to_string(it).unwrap());
        // All but the idle time.
        Self {
            ticks: sum_of(&[1, 2, 3, 6, 7], &stat),
            kib: -number_after("MemAvailable:", &memory),
        }
    }

    /// With the time of the programs that it has run, and its peak memory.
    pub fn of_program(cluster: &Node, node: &str, program: &str) -> Self {
        let find = format!("cd /proc/$(systemctl show --value --property MainPID {program})");
        let said = cluster.shell_on(node, &format!("{find}; cat stat status"));
        Self { ticks: sum_of(&[13, 14, 15, 16], &said), kib: number_after("VmHWM:", &said) }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { ticks: self.ticks - earlier.ticks, kib: self.kib - earlier.kib }
    }

    pub fn each(self, count: u32) -> String {
        let (ticks, kib) = (self.ticks / f64::from(count), self.kib / f64::from(count));
        format!("{:.1} ms, {kib:.1} KiB", 1000.0 * ticks / TICKS_A_SECOND)
    }
}
