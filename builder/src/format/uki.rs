//! Makes a unified kernel image, by adding sections to systemd's stub.

use anyhow::{Context, Result, anyhow, ensure};
use kimg_firstboot::layout::BLOCK;
use object::pe::{self, ImageDosHeader, ImageNtHeaders64, ImageSectionHeader};
use object::read::pe::ImageNtHeaders;
use object::{LittleEndian as LE, U32, pod};

pub fn assemble(stub: &[u8], sections: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let headers_at = ImageDosHeader::parse(stub)?.nt_headers_offset() as usize;
    let mut table_at = headers_at as u64;
    let (headers, _) = ImageNtHeaders64::parse(stub, &mut table_at)?;
    let mut headers = *headers;
    let (file, optional) = (&mut headers.file_header, &mut headers.optional_header);

    let own_count = usize::from(file.number_of_sections.get(LE));
    let entry_at = |index: usize| table_at as usize + index * size_of::<ImageSectionHeader>();
    let has_room =
        entry_at(own_count + sections.len()) <= optional.size_of_headers.get(LE) as usize;
    ensure!(has_room, "the stub has no room for more sections");
    let file_alignment = optional.file_alignment.get(LE) as usize;
    let memory_alignment = optional.section_alignment.get(LE) as usize;
    let word =
        |number: usize| u32::try_from(number).context("the kernel and initrd are over 4 GiB");

    let mut image = stub.to_vec();
    let mut end_in_memory = optional.size_of_image.get(LE) as usize;
    for (index, (name, data)) in sections.iter().enumerate() {
        let start = image.len().next_multiple_of(file_alignment);
        let address = end_in_memory.next_multiple_of(memory_alignment);
        image.resize(start, 0);
        image.extend(*data);
        // So that an update finds the blocks of each unchanged section on the node.
        image.resize(image.len().next_multiple_of(BLOCK as usize), 0);
        end_in_memory = address + data.len();

        let mut entry = ImageSectionHeader {
            virtual_size: U32::new(LE, word(data.len())?),
            virtual_address: U32::new(LE, word(address)?),
            size_of_raw_data: U32::new(LE, word(image.len() - start)?),
            pointer_to_raw_data: U32::new(LE, word(start)?),
            characteristics: U32::new(
                LE,
                pe::IMAGE_SCN_CNT_INITIALIZED_DATA | pe::IMAGE_SCN_MEM_READ,
            ),
            ..ImageSectionHeader::default()
        };
        entry.name[..name.len()].copy_from_slice(name.as_bytes());
        patch(&mut image, entry_at(own_count + index), &entry)?;
    }
    file.number_of_sections.set(LE, (own_count + sections.len()) as u16);
    optional.size_of_image.set(LE, word(end_in_memory.next_multiple_of(memory_alignment))?);
    optional.check_sum.set(LE, 0);
    patch(&mut image, headers_at, &headers)?;
    Ok(image)
}

fn patch<T: pod::Pod>(image: &mut [u8], at: usize, value: &T) -> Result<()> {
    let (place, _) =
        pod::from_bytes_mut(&mut image[at..]).map_err(|()| anyhow!("the stub is cut short"))?;
    *place = *value;
    Ok(())
}
