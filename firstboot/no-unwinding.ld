/* A panic aborts the agent, so the tables for unwinding would be an eighth of it for nothing. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;
