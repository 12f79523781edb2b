/* Preloaded into jobs that use real launchers. torch's stores listen on every interface, whatever they are told. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    int (*real)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address->sa_family == AF_INET) {
        struct sockaddr_in v4 = *(const struct sockaddr_in *)address;
        if (v4.sin_addr.s_addr == INADDR_ANY) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return real(socket, (struct sockaddr *)&v4, sizeof v4);
    }
    if (address->sa_family == AF_INET6) {
        struct sockaddr_in6 v6 = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) inet_pton(AF_INET6, "::ffff:127.0.0.1", &v6.sin6_addr);
        return real(socket, (struct sockaddr *)&v6, sizeof v6);
    }
    return real(socket, address, length);
}
