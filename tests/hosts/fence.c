/* Preloaded into every process of a test host.
 *
 * Ray connects a socket to a public address to learn its own. The hosts have no route there, and
 * this turns the call down before it reaches the kernel. Ray then goes by the host's name.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_inside_v4(const void *bytes) {
  in_addr_t address = ntohl(*(const in_addr_t *)bytes);
  return address == INADDR_ANY || address >> 24 == 127 || address >> 8 == 0x0a4d00; /* 10.77.0 */
}

static int is_inside(__CONST_SOCKADDR_ARG peer) {
  if (!peer.__sockaddr__) return 1;
  if (peer.__sockaddr__->sa_family == AF_INET) return is_inside_v4(&peer.__sockaddr_in__->sin_addr);
  if (peer.__sockaddr__->sa_family != AF_INET6) return 1;
  const struct in6_addr *address = &peer.__sockaddr_in6__->sin6_addr;
  if (IN6_IS_ADDR_V4MAPPED(address)) return is_inside_v4(&address->s6_addr[12]);
  return IN6_IS_ADDR_LOOPBACK(address) || IN6_IS_ADDR_UNSPECIFIED(address);
}

int connect(int descriptor, __CONST_SOCKADDR_ARG peer, socklen_t size) {
  if (is_inside(peer)) return syscall(SYS_connect, descriptor, peer.__sockaddr__, size);
  errno = ENETUNREACH;
  return -1;
}
