//! The lookup table against a list of its rows.

use std::collections::HashMap;

use winnow_engine::lookup::Table;
use winnow_engine::rows::{Batch, Field};
use winnow_engine::runtime::{Counter, Files, Memory, Signals, Slab};

use crate::meter;

/// A host that has only a file.
#[derive(Default)]
struct Disk {
    file: Vec<u8>,
    reads: usize,
}

// SAFETY: it gives out no memory.
unsafe impl Memory for Disk {
    fn allocate_shared(&mut self, _: usize) -> Option<Slab> {
        None
    }

    fn allocate_private(&mut self, _: usize) -> *mut u64 {
        unreachable!("a lookup table is on the heap")
    }

    fn map_slabs(&mut self) -> Vec<*mut u64> {
        Vec::new()
    }

    fn retire_slabs(&mut self) {}

    fn release(&mut self) {}
}

// SAFETY: a read copies what was written.
unsafe impl Files for Disk {
    fn write_at(&mut self, _: usize, offset: u64, data: &[u8]) {
        assert_eq!(offset as usize, self.file.len());
        meter::counting(false, || self.file.extend_from_slice(data));
    }

    fn read_at(&mut self, _: usize, offset: u64, data: &mut [u8]) {
        self.reads += 1;
        data.copy_from_slice(&self.file[offset as usize..][..data.len()]);
    }
}

// SAFETY: nobody waits.
unsafe impl Signals for Disk {
    fn check_interrupts(&mut self) {}

    fn wait_until(&mut self, _: &dyn Fn() -> bool) {
        unreachable!("a lookup table is private")
    }

    fn wake_all(&mut self) {}
}

/// A row is its number, and a string that is NULL in every seventh.
fn text_of(number: u64) -> Option<Vec<u8>> {
    let len = if number % 1009 == 1 { 9000 } else { number as usize % 19 };
    (!number.is_multiple_of(7)).then(|| vec![number as u8; len])
}

fn new_table(budget_bytes: usize) -> Table {
    Table::new(&[Field::Word(8), Field::Bytes], true, budget_bytes)
}

fn add(table: &mut Table, disk: &mut Disk, numbers: std::ops::Range<u64>, hash: impl Fn(u64) -> u32) {
    let texts: Vec<_> = numbers.clone().map(text_of).collect();
    let mut batch = Batch::new(2, 0..2, texts.len());
    for (row, (number, text)) in numbers.clone().zip(&texts).enumerate() {
        batch.columns[0].words[row] = number;
        match text {
            Some(text) => {
                (batch.columns[1].words[row], batch.columns[1].lens[row]) = (text.as_ptr() as u64, text.len() as u32)
            }
            None => batch.columns[1].set_null(row),
        }
    }
    // SAFETY: the texts outlive the call, and the table always gets this host.
    unsafe { table.add(disk, &batch, &Vec::from_iter(0..texts.len() as u32), &Vec::from_iter(numbers.map(hash))) };
}

fn search(table: &mut Table, disk: &mut Disk, hash: Option<u32>, limit: usize) -> Vec<u64> {
    let mut numbers = Vec::new();
    // SAFETY: the table always gets this host, and its output is read before the next call.
    unsafe {
        table.find(disk, hash);
        while let len @ 1.. = table.next(disk, limit) {
            let [ids, texts] = &table.output().columns[..] else { unreachable!("two fields") };
            for row in 0..len {
                let text =
                    || std::slice::from_raw_parts(texts.words[row] as *const u8, texts.lens[row] as usize).to_vec();
                assert_eq!((!texts.nulls[row]).then(text), text_of(ids.words[row]));
                numbers.push(ids.words[row]);
            }
        }
    }
    numbers
}

#[test]
fn rows_come_back_in_their_order_while_the_table_grows_and_after() {
    let hashes: [fn(u64) -> u32; 4] =
        [|n| n as u32, |n| (n % 97) as u32, |n| (n as u32) << 20, |n| if n % 3 == 0 { 0 } else { !(n as u32 / 5) }];
    for (hash, budget) in
        hashes.into_iter().flat_map(|hash| [32 << 10, 256 << 10, 64 << 20].map(|budget| (hash, budget)))
    {
        let (mut table, mut disk, mut expected) = (new_table(budget), Disk::default(), HashMap::<u32, Vec<u64>>::new());
        let mut check =
            |table: &mut Table, disk: &mut Disk, added: std::ops::Range<u64>, asked: std::ops::Range<u64>| {
                added.for_each(|number| expected.entry(hash(number)).or_default().push(number));
                for number in asked.step_by(101) {
                    let found = search(table, disk, Some(hash(number)), 1 + number as usize % 40);
                    assert_eq!(found, expected.get(&hash(number)).cloned().unwrap_or_default(), "{number} in {budget}");
                }
            };
        for start in (0..30_000).step_by(30) {
            add(&mut table, &mut disk, start..start + 30, hash);
            check(&mut table, &mut disk, start..start + 30, start / 2..start / 2 + u64::from(start % 900 == 0));
        }
        table.complete();
        (0..4).for_each(|round| check(&mut table, &mut disk, 0..0, round..31_000));
        let mut all = search(&mut table, &mut disk, None, 50);
        all.sort_unstable();
        assert!(all.into_iter().eq(0..30_000));
        assert_eq!(table.take_stats()[Counter::BytesWritten] > 0, budget < 1 << 20);
    }
}

#[test]
fn far_past_the_budget_a_hit_takes_one_read_and_most_misses_none() {
    const BUDGET: usize = 256 << 10;
    const ROWS: u64 = 150_000;
    let mut disk = Disk::default();
    let mut table = meter::counting(true, || {
        let mut table = new_table(BUDGET);
        (0..ROWS).step_by(100).for_each(|start| add(&mut table, &mut disk, start..start + 100, |number| number as u32));
        table.complete();
        (0..20_000).for_each(|number| assert_eq!(search(&mut table, &mut disk, Some(number), 9), [u64::from(number)]));
        table
    });
    assert!(meter::peak_bytes() <= BUDGET * 3 / 2, "{} bytes", meter::peak_bytes());
    assert!(table.take_stats()[Counter::PeakBytes] as usize <= BUDGET * 5 / 4);
    for (first, max_reads) in [(50_000, 1100), (1_000_000, 900)] {
        disk.reads = 0;
        (first..first + 1000).for_each(|number| drop(search(&mut table, &mut disk, Some(number), 9)));
        assert!(disk.reads <= max_reads, "{} reads from {first}", disk.reads);
    }
}
