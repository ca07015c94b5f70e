# Code that no compiler makes. `_start` calls each function once and exits with 0 if all gave 7.
.macro function name
.globl \name
.type \name, @function
\name:
.endm
.macro end name
.size \name, . - \name
.endm
.macro expect name
mov $3, %edi
call \name
cmp $7, %eax
jne failed
.endm

.text
function _start
expect with_data
expect looping
expect maybe_tail
expect runs_over
expect midway
expect seven
expect locked
expect swapped
xor %edi, %edi
jmp leave
failed: mov $1, %edi
leave: mov $60, %eax
syscall
hlt
end _start

# Its data would pass for returns.
function with_data
jmp 1f
0: .byte 0xc3, 0xc3, 0xc3, 0xc3
1: mov 0b(%rip), %eax
sub $0xc3c3c3c3 - 7, %eax
ret
end with_data

function looping
dec %edi
jnz looping
mov $7, %eax
ret
end looping

function maybe_tail
cmp $4, %edi
je with_data
cmp $3, %edi
je seven
ret
end maybe_tail

function runs_over
inc %edi
end runs_over
.balign 16
function seven
mov $6, %eax
.Lrest: inc %eax
ret
end seven

function midway
mov $6, %eax
jmp .Lrest
end midway

function locked
lock incl -8(%rsp)
mov $7, %eax
ret
end locked

function swapped
mov $7, %r8d
xchg %eax, %r8d
ret
end swapped

function vector
vpor %xmm1, %xmm2, %xmm3
ret
end vector

.globl table
table: .byte 0xc3, 0x90
